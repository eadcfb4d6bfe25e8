"""Reads a checkpoint's tensors from this machine's disk, and writes the standard layout."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.model.config import TokenizerConfig
from pipeline.model.header import read_header
from pipeline.model.source import (
    SUBFOLDER,
    WEIGHTS_FILE,
    ModelSource,
    check_tensors,
    combine_digests,
    require_files,
)
from pipeline.storage.folders import Folder

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class Checkpoint:
    """Hands out one tensor at a time.

    It reads where `safetensors` would map, since mapped pages count as the process's memory beside
    the converted weights, and are slow on network disks.
    """

    def __init__(self, folder: Folder, files: tuple[str, ...]) -> None:
        require_files(folder, files)
        self.name = folder.name
        self.paths = {file: folder.fetch(file) for file in files}
        self._stamps = {file: _stamp(path.stat()) for file, path in self.paths.items()}
        self.headers = {
            file: read_header(partial(_read_start, path), path.stat().st_size, str(path))
            for file, path in self.paths.items()
        }
        self.homes = {key: file for file, header in self.headers.items() for key in header}

    def digest(self) -> str:
        return combine_digests(map(_sha256, self.paths.values()))

    def require_digest(self, digest: str | None) -> None:
        if digest is not None and (found := self.digest()) != digest:
            files = ", ".join(str(path.resolve()) for path in self.paths.values())
            raise UsageError(
                f"The weights of {self.name} on the node {os.uname().nodename} have the digest "
                f"{found}, not {digest}. Replace {files}, or delete it if it is a cached download."
            )

    def load(
        self, key: str, dtype: torch.dtype | None = None, device: torch.device | None = None
    ) -> Tensor:
        """It is checked before the cast, because what overflows fp16 is mended later."""
        tensor = self._read(key).to(device=device)
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise UsageError(
                f"The model {self.name} has NaN or infinite values in {key}. Choose another model."
            )
        return tensor.to(dtype=dtype)

    def _read(self, key: str) -> Tensor:
        if key not in self.homes:
            raise UsageError(f"The model {self.name} lacks the tensor {key}. Choose another model.")
        file = self.homes[key]
        stored = self.headers[file][key]
        if stored.dtype not in _DTYPES:
            raise UsageError(f"The model {self.name} has {key} as {stored.dtype}, not as floats.")
        data = torch.empty(stored.end - stored.start, dtype=torch.uint8, device="cpu")
        with open(self.paths[file], "rb") as stream:
            stream.seek(stored.start)
            stream.readinto(data.numpy().data)
            if _stamp(os.fstat(stream.fileno())) != self._stamps[file]:
                raise UsageError(f"{self.paths[file]} changed while in use. Start again.")
        return data.view(_DTYPES[stored.dtype]).view(stored.shape)


def open_checkpoint(source: ModelSource, digest: str | None = None) -> Checkpoint:
    """Fetches the weights, and checks them against the configuration and `digest`."""
    checkpoint = Checkpoint(source.folder, source.weight_files)
    check_tensors(checkpoint.headers, source.config, source.name)
    checkpoint.require_digest(digest)
    return checkpoint


def save_checkpoint(
    folder: str | os.PathLike[str], config: TokenizerConfig, tensors: Mapping[str, Tensor]
) -> None:
    target = Path(folder) / SUBFOLDER
    target.mkdir(parents=True, exist_ok=True)
    for file, content in config.as_files().items():
        (target / file).write_text(json.dumps(content, indent=2) + "\n")
    unfinished = target / f"{WEIGHTS_FILE}.partial"
    save_file({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}, unfinished)
    # The library makes its file private, which would hide it from a cluster's other users.
    unfinished.chmod((target / file).stat().st_mode)
    unfinished.replace(target / WEIGHTS_FILE)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _read_start(path: Path, limit: int) -> bytes:
    with open(path, "rb") as stream:
        return stream.read(limit)


def _sha256(path: Path) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
