"""The table of contents of a safetensors file, read without torch and without its weights."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.errors import UsageError

FLOAT_BYTES = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}
_FIRST_READ_BYTES = 1 << 17
_LARGEST_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    start: int  # In bytes from the start of the file.
    end: int


def read_header(read: Callable[[int], bytes], size: int, name: str) -> dict[str, StoredTensor]:
    """`read(n)` gives the first `n` bytes of the file called `name`, which has `size` in all."""
    data = read(_FIRST_READ_BYTES)
    if data.startswith(b"version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer and holds no weights. Run `git lfs pull`.")
    body = 8 + int.from_bytes(data[:8], "little")
    try:
        if body > min(size, _LARGEST_HEADER_BYTES):
            raise ValueError("the header's length is impossible")
        header = json.loads((data if body <= len(data) else read(body))[8:body])
        header.pop("__metadata__", None)
        tensors = {key: _parse_entry(entry, body) for key, entry in header.items()}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UsageError(
            f"{name} is not a safetensors file, or is damaged. Copy or download it again."
        ) from None
    needed = max((tensor.end for tensor in tensors.values()), default=body)
    if size < needed:
        raise UsageError(
            f"{name} is truncated: it has {size:,} of {needed:,} bytes. Copy or download it again."
        )
    return tensors


def _parse_entry(entry: dict, body: int) -> StoredTensor:
    start, end = map(int, entry["data_offsets"])
    dtype, shape = entry["dtype"], tuple(map(int, entry["shape"]))
    if start < 0 or (dtype in FLOAT_BYTES and end - start != FLOAT_BYTES[dtype] * math.prod(shape)):
        raise ValueError("the offsets do not fit the shape")
    return StoredTensor(dtype, shape, body + start, body + end)
