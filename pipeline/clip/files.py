"""The files that a CLIP model is made of, out of a folder that may hold many more."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.storage.folders import Folder, open_folder, read_json

TOKENIZER_MARKS = ("tokenizer_config.json", "tokenizer.json")
TOKENIZER_FILES = (
    *TOKENIZER_MARKS,
    # Older tokenizers are known only by the model_type in their model's configuration.
    "config.json",
    "added_tokens.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
)


@dataclass(frozen=True)
class Files:
    folder: Folder
    names: tuple[str, ...]

    @classmethod
    def present(cls, folder: Folder, names: Iterable[str]) -> Files:
        return cls(folder, tuple(name for name in names if name in folder.files))

    def fetch(self) -> dict[str, Path]:
        return {name: self.folder.fetch(name) for name in self.names}


def tokenizer_files(folder: Folder) -> Files:
    files = Files.present(folder, TOKENIZER_FILES)
    refuse_remote_code(files)
    return files


def locate_tokenizer(model: str) -> Files:
    return tokenizer_files(open_folder(model, TOKENIZER_MARKS, usual_files=TOKENIZER_FILES))


def has_tokenizer(folder: Folder) -> bool:
    return any(mark in folder.files for mark in TOKENIZER_MARKS)


def refuse_remote_code(files: Files) -> None:
    """A stock class in place of the repository's own might compute something else in silence."""
    for name in files.names:
        if name.endswith("config.json") and "auto_map" in read_json(files.folder, name):
            raise UsageError(
                f"{name} of {files.folder.name} asks for remote code, which is never run. "
                "Choose a model that transformers or open_clip can load by itself."
            )


@contextmanager
def linked(files: Mapping[str, Path]) -> Iterator[Path]:
    """A folder of just these files, so that a library reads nothing that the digest leaves out."""
    with tempfile.TemporaryDirectory(prefix="shardtok-") as folder:
        for name, path in files.items():
            Path(folder, name).symlink_to(path)
        yield Path(folder)
