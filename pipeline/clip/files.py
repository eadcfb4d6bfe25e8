"""The files that a CLIP model is made of, out of a folder that may hold many more."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.storage.folders import Folder, open_folder, read_json

VOCABULARIES = (
    "tokenizer.json",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
)
TOKENIZER_FILES = (
    *VOCABULARIES,
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
    # Older tokenizers are known only by the model_type in their model's configuration.
    "config.json",
)


@dataclass(frozen=True)
class Files:
    folder: Folder
    names: tuple[str, ...]

    @classmethod
    def present(cls, folder: Folder, names: Iterable[str]) -> Files:
        return cls(folder, tuple(name for name in names if name in folder.files))

    @classmethod
    def required(cls, folder: Folder, names: Iterable[str]) -> Files:
        return cls(folder, tuple(first_of(folder, (name,)) for name in names))

    def fetch(self) -> dict[str, Path]:
        return {name: self.folder.fetch(name) for name in self.names}


def first_of(folder: Folder, names: Sequence[str]) -> str:
    for name in names:
        if name in folder.files:
            return name
    raise UsageError(f"the CLIP model {folder.name} has no {names[0]}. Copy the whole model.")


def tokenizer_files(folder: Folder) -> Files:
    # Without one, transformers would make up a tokenizer that knows no word.
    first_of(folder, VOCABULARIES)
    files = Files.present(folder, TOKENIZER_FILES)
    refuse_remote_code(files)
    return files


def locate_tokenizer(model: str) -> Files:
    return tokenizer_files(open_folder(model, VOCABULARIES, usual_files=TOKENIZER_FILES))


def has_tokenizer(folder: Folder) -> bool:
    return any(name in folder.files for name in VOCABULARIES)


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
