"""Writes shards whose bytes depend on their samples alone."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Mapping
from typing import IO, Self

import numpy as np


class ShardWriter:
    """A pax tar with no times or owners. Only a block that succeeds writes the end marker."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            marker = 2 * tarfile.BLOCKSIZE
            self._file.write(bytes(marker + -(self._size + marker) % tarfile.RECORDSIZE))

    def add(self, key: str, fields: Mapping[str, bytes]) -> None:
        for field, data in fields.items():
            member = tarfile.TarInfo(f"{key}.{field}")
            member.size = len(data)
            header = member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
            for part in (header, data, bytes(-len(data) % tarfile.BLOCKSIZE)):
                self._file.write(part)
                self._size += len(part)


def npy_bytes(array: np.ndarray) -> bytes:
    """The array as a .npy file, in row order whatever its layout in memory."""
    file = io.BytesIO()
    np.save(file, np.asarray(array, order="C"), allow_pickle=False)
    return file.getvalue()
