"""Where a CLIP model lies and what it is, found without loading it and without torch."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.clip import registry
from pipeline.clip.files import (
    TOKENIZER_FILES,
    Files,
    first_of,
    has_tokenizer,
    locate_tokenizer,
    refuse_remote_code,
    tokenizer_files,
)
from pipeline.clip.text import open_clip_text_config, open_clip_text_rule
from pipeline.errors import ShardtokError, UsageError
from pipeline.extras import require_extra
from pipeline.storage.folders import Folder, open_folder, read_json

TRANSFORMERS_CONFIG = "config.json"
TRANSFORMERS_TYPES = ("clip", "siglip")
TRANSFORMERS_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
TRANSFORMERS_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
OPEN_CLIP_CONFIG = "open_clip_config.json"
OPEN_CLIP_WEIGHTS = (
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
)
OPENVINO_CONFIG = "openvino_clip.json"
OPENVINO_FORMAT = 1
OPENVINO_TOWERS = {
    "image": ("openvino_image.xml", "openvino_image.bin"),
    "text": ("openvino_text.xml", "openvino_text.bin"),
}

_MARKS = (TRANSFORMERS_CONFIG, OPEN_CLIP_CONFIG, OPENVINO_CONFIG)
_USUAL_FILES = (
    *TRANSFORMERS_PROCESSORS,
    *TRANSFORMERS_WEIGHTS,
    *OPEN_CLIP_WEIGHTS,
    *OPENVINO_TOWERS["image"],
    *OPENVINO_TOWERS["text"],
    *TOKENIZER_FILES,
)


@dataclass(frozen=True)
class ClipSource:
    """Picklable and pinned: the driver locates a model, and each worker loads it."""

    kind: Literal["transformers", "open_clip", "openvino"]
    config: dict[str, Any]
    network: Files
    tokenizer: Files

    @property
    def name(self) -> str:
        return self.network.folder.name

    @property
    def version(self) -> str:
        """Changes when `digest` may have, and reads no weights."""
        parts = self.network, self.tokenizer
        return _hash([self.config, *(part.folder.version(part.names) for part in parts)])[:32]

    def digest(self) -> str:
        """Of all that decides scores, and the same wherever a copy of the model lies."""
        parts = self.network, self.tokenizer
        sums = [{name: part.folder.sha256(name) for name in part.names} for part in parts]
        return _hash([self.config, *sums])

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Libraries meet a damaged model with exceptions of every type."""
        try:
            yield
        except (ShardtokError, MemoryError):
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:400].rstrip(".")
            raise UsageError(
                f"the CLIP model {self.name} cannot be loaded: {cause} ({type(error).__name__}). "
                "Check that its files are whole and belong together."
            ) from error


def locate_clip(model: str | os.PathLike[str]) -> ClipSource:
    """A folder, a URL, `[hf-hub:]ORG/NAME[/FOLDER][@REVISION]`, or open_clip's `NAME[:TAG]`."""
    require_extra("clip")
    model = os.fspath(model)
    scheme, _, rest = model.partition(":")
    if scheme in ("hf-hub", "local-dir"):
        return _identify(open_folder(rest, _MARKS, usual_files=_USUAL_FILES), OPEN_CLIP_CONFIG)
    if model and "/" not in model and not os.path.exists(model):
        entry = registry.look_up(model)
        # open_clip too prefers safetensors, where a repository has them beside a pickle.
        twin = os.path.splitext(entry.file)[0] + ".safetensors"
        weights = (twin, entry.file) if entry.file else OPEN_CLIP_WEIGHTS
        folder = open_folder(entry.repository, (*_MARKS, *weights))
        return _open_clip(folder, entry.config, weights)
    return _identify(open_folder(model, _MARKS, usual_files=_USUAL_FILES), TRANSFORMERS_CONFIG)


def _identify(folder: Folder, preferred: str) -> ClipSource:
    """Many repositories hold the layouts of both libraries, and then `preferred` decides."""
    if OPENVINO_CONFIG in folder.files:
        return _openvino(folder)
    if OPEN_CLIP_CONFIG in folder.files and not (
        preferred == TRANSFORMERS_CONFIG and _suits_transformers(folder)
    ):
        weights = (*OPEN_CLIP_WEIGHTS, "model.safetensors", "pytorch_model.bin")
        return _open_clip(folder, read_json(folder, OPEN_CLIP_CONFIG), weights)
    return _transformers(folder)


def _suits_transformers(folder: Folder) -> bool:
    return (
        TRANSFORMERS_CONFIG in folder.files
        and read_json(folder, TRANSFORMERS_CONFIG).get("model_type") in TRANSFORMERS_TYPES
        and any(name in folder.files for name in TRANSFORMERS_WEIGHTS)
    )


def _transformers(folder: Folder) -> ClipSource:
    config = read_json(folder, TRANSFORMERS_CONFIG)
    if config.get("model_type") not in TRANSFORMERS_TYPES:
        raise UsageError(
            f"{folder.name} has the model_type {config.get('model_type')!r}. "
            "Give a CLIP or a SigLIP of a fixed resolution, with both of its towers."
        )
    weights = [first_of(folder, TRANSFORMERS_WEIGHTS)]
    if weights[0].endswith(".index.json"):
        parts = set(read_json(folder, weights[0]).get("weight_map", {}).values())
        weights += Files.required(folder, sorted(parts)).names
    first_of(folder, TRANSFORMERS_PROCESSORS)
    network = Files.present(folder, (TRANSFORMERS_CONFIG, *TRANSFORMERS_PROCESSORS, *weights))
    refuse_remote_code(network)
    return ClipSource("transformers", config, network, tokenizer_files(folder))


def _open_clip(folder: Folder, config: dict[str, Any], weights: tuple[str, ...]) -> ClipSource:
    model = config.get("model_cfg")
    if not isinstance(model, dict) or "vision_cfg" not in model:
        raise UsageError(
            f"{folder.name} is no model of images and texts: its configuration has no model_cfg "
            "with a vision_cfg."
        )
    if open_clip_text_rule(model).kind == "open_clip_bpe":
        tokenizer = Files(folder, ())
    elif has_tokenizer(folder):
        tokenizer = tokenizer_files(folder)
    else:
        tokenizer = locate_tokenizer(open_clip_text_config(model)["hf_tokenizer_name"])
    return ClipSource("open_clip", config, Files(folder, (first_of(folder, weights),)), tokenizer)


def _openvino(folder: Folder) -> ClipSource:
    require_extra("openvino")
    config = read_json(folder, OPENVINO_CONFIG)
    if config.get("format") != OPENVINO_FORMAT:
        raise UsageError(
            f"{folder.name} is an OpenVINO export of format {config.get('format')}, and this "
            f"release reads format {OPENVINO_FORMAT}. Upgrade shardtok, or export the model again."
        )
    names = [name for tower in config.get("towers", ()) for name in OPENVINO_TOWERS.get(tower, ())]
    tokenizer = Files.required(folder, config.get("tokenizer_files", ()))
    refuse_remote_code(tokenizer)
    return ClipSource("openvino", config, Files.required(folder, names), tokenizer)


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
