"""Which model a name means. The driver locates and checks it without torch; workers load it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipeline.errors import UsageError
from pipeline.model.config import (
    CONFIG_FILE,
    ENCODER_PREFIX,
    PREPROCESSOR_FILE,
    QUANTIZER_PREFIX,
    TokenizerConfig,
    parse_config,
)
from pipeline.model.header import FLOAT_BYTES, StoredTensor, read_header
from pipeline.storage.folders import Folder, open_folder, read_json
from pipeline.wording import some

DEFAULT_MODEL = "inclusionAI/LLaDA2.0-Uni"
SUBFOLDER = "image_tokenizer"
WEIGHTS_FILE = "image_tokenizer.safetensors"
INDEX_FILE = "model.safetensors.index.json"

Headers = Mapping[str, Mapping[str, StoredTensor]]  # By file, then by tensor.


@dataclass(frozen=True)
class ModelSource:
    name: str
    config: TokenizerConfig
    version: str  # Changes when the weights do, and is known without reading them.
    folder: Folder = field(repr=False, compare=False)
    weight_files: tuple[str, ...]

    def digest(self) -> str:
        """The sha256 of the weights. For one file it is what `sha256sum` prints."""
        require_files(self.folder, self.weight_files)
        return combine_digests(map(self.folder.sha256, self.weight_files))

    def check(self) -> None:
        """Refuses weights that do not fit the configuration, from the files' headers alone."""
        check_tensors(read_headers(self.folder, self.weight_files), self.config, self.name)


def locate_model(model: str | os.PathLike[str]) -> ModelSource:
    """`model` is a folder, an fsspec URL, or a Hugging Face id with an optional `@revision`."""
    return read_source(open_model_folder(model))


def read_source(folder: Folder, pixels: Mapping[str, Any] | None = None) -> ModelSource:
    """`pixels` stands in for the folder's preprocessor file."""
    content = read_json(folder, CONFIG_FILE)
    config = parse_config(content, pixels or read_json(folder, PREPROCESSOR_FILE), folder.name)
    files = find_weight_files(folder, (ENCODER_PREFIX, QUANTIZER_PREFIX))
    return ModelSource(folder.name, config, folder.version(files), folder, files)


def open_model_folder(model: str | os.PathLike[str]) -> Folder:
    weights = WEIGHTS_FILE, "model.safetensors"
    marks = CONFIG_FILE, PREPROCESSOR_FILE
    return open_folder(model, marks, subfolder=SUBFOLDER, usual_files=weights)


def find_weight_files(
    folder: Folder, prefixes: tuple[str, ...], index: str = INDEX_FILE
) -> tuple[str, ...]:
    """Every safetensors file, or those where an index puts a tensor under one of `prefixes`."""
    if index not in folder.files:
        return tuple(f for f in folder.files if f.endswith(".safetensors") and f[0] != ".")
    homes = read_json(folder, index).get("weight_map")
    if not isinstance(homes, dict):
        raise UsageError(f"{index} of {folder.name} has no weight_map. Copy it again.")
    return tuple(sorted({str(file) for key, file in homes.items() if key.startswith(prefixes)}))


def read_headers(folder: Folder, files: tuple[str, ...]) -> Headers:
    require_files(folder, files)
    return {
        file: read_header(partial(folder.read, file), folder.size(file), f"{file} of {folder.name}")
        for file in files
    }


def require_files(folder: Folder, files: tuple[str, ...]) -> None:
    absent = [file for file in files if file not in folder.files]
    if absent or not files:
        what = some(absent, 1) if absent else "its weights (*.safetensors)"
        raise UsageError(f"The model {folder.name} lacks {what}. Copy the whole checkpoint.")


def combine_digests(digests: Iterable[str]) -> str:
    first, *others = ordered = sorted(digests)
    return hashlib.sha256("".join(ordered).encode()).hexdigest() if others else first


def check_tensors(headers: Headers, config: TokenizerConfig, name: str) -> None:
    def refuse(fault: str) -> UsageError:
        return UsageError(
            f"The model {name} {fault}. "
            f"Check that its weights and its {CONFIG_FILE} are whole and belong together."
        )

    shapes = config.tensor_shapes()
    homes: dict[str, str] = {}
    for file, header in headers.items():
        for key, tensor in header.items():
            if key.startswith(f"{ENCODER_PREFIX}blocks.") and key not in shapes:
                raise refuse(
                    f"has the tensor {key}, which has no place with depth {config.depth} "
                    f"and attention_bias {str(config.attention_bias).lower()}"
                )
            if key not in shapes:
                continue
            if homes.setdefault(key, file) != file:
                raise refuse(f"has the tensor {key} twice, in {homes[key]} and in {file}")
            if tensor.shape != shapes[key]:
                raise refuse(f"has {key} of shape {list(tensor.shape)}, not {list(shapes[key])}")
            if tensor.dtype not in FLOAT_BYTES:
                raise refuse(f"has {key} as {tensor.dtype}, not as {' or '.join(FLOAT_BYTES)}")
    if missing := [key for key in shapes if key not in homes]:
        raise refuse(f"lacks the tensor {some(missing, 1)}")
