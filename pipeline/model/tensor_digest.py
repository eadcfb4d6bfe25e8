"""A digest of a model's tensors, which stays the same when they are saved into other files."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import BinaryIO, Protocol, runtime_checkable

from pipeline.model.header import StoredTensor
from pipeline.storage import Storage
from pipeline.storage.folders import Folder, StoredFolder

Tensors = Mapping[str, tuple[str, StoredTensor]]
"""By name: the file, and the place in it."""


@runtime_checkable
class SafetensorsSpec(Protocol):
    """What an `EncoderSpec` also has if its weights are safetensors."""

    def stored_tensors(self) -> tuple[Folder, Tensors]:
        """Those that the encoder uses."""


def tensor_digest(spec: object, may_download: bool = True) -> str | None:
    """None for a model without safetensors, or on the hub unless it may be downloaded."""
    if not isinstance(spec, SafetensorsSpec):
        return None
    folder, tensors = spec.stored_tensors()
    if not (may_download or isinstance(folder, StoredFolder)):
        return None
    parts = {}
    for file in sorted({file for file, _ in tensors.values()}):
        own = {name: tensor for name, (home, tensor) in tensors.items() if home == file}
        with _open(folder, file) as stream:
            for name, tensor in sorted(own.items(), key=lambda item: item[1].start):
                parts[name] = tensor.dtype, tensor.shape, _sha256(stream, tensor)
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _open(folder: Folder, file: str) -> BinaryIO:
    if isinstance(folder, StoredFolder):
        return Storage().open(folder.entries[file])
    return folder.fetch(file).open("rb")


def _sha256(stream: BinaryIO, tensor: StoredTensor) -> str:
    digest = hashlib.sha256()
    stream.seek(tensor.start)
    for start in range(tensor.start, tensor.end, 1 << 20):
        digest.update(stream.read(min(1 << 20, tensor.end - start)))
    return digest.hexdigest()
