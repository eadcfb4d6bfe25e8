"""The `.pt` files that LLaDA2.0-Uni's own scripts read, one for each image."""

from __future__ import annotations

import hashlib
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pipeline.training.fields import GRID, grid_names, read_npy

MAX_STEM_BYTES = 180  # a name has 255, and a temporary file beside it needs some
UNSAFE = re.compile(r'^\.|[%~/\\:*?"<>|#\[\]\x00-\x1f\x7f\ud800-\udfff]')


class PtFile(NamedTuple):
    stem: str  # `KEY` for `tokens`, and `KEY.left` for `left.tokens`
    data: bytes
    tokens: int


def pt_files(shard: str, key: str, fields: Mapping[str, bytes]) -> Iterator[PtFile]:
    import torch

    for grid in grid_names(fields):
        ids = read_npy(fields[f"{grid}.npy"])
        metadata = {**json.loads(fields[f"{grid}.json"]), "shard": shard, "key": key}
        flat = torch.from_numpy(ids.ravel().astype(np.int64))
        file = io.BytesIO()
        torch.save({"semantic_token_ids": flat, "metadata": metadata}, file)
        yield PtFile(f"{key}.{grid}".removesuffix(f".{GRID}"), file.getvalue(), ids.size)


def file_name(stem: str, taken: set[str]) -> str:
    """A name with no folder in it, unlike any in `taken`, to which it is added."""
    safe = UNSAFE.sub(_escape, stem)
    data = safe.encode()
    if not 0 < len(data) <= MAX_STEM_BYTES:
        digest = hashlib.sha256(data).hexdigest()[:16]
        safe = f"{data[:MAX_STEM_BYTES].decode(errors='ignore')}~{digest}"
    name, repeat = safe, 1
    while _folded(name) in taken:
        repeat += 1
        name = f"{safe}~{repeat}"
    taken.add(_folded(name))
    return f"{name}.pt"


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def _folded(name: str) -> str:
    """Some file systems do not tell cases apart, nor the forms of an accented letter."""
    return unicodedata.normalize("NFD", name).casefold()
