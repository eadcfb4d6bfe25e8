"""Megatron's indexed dataset: the ids in a `.bin`, and where each sequence lies in an `.idx`."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

MAGIC = b"MMIDIDX\x00\x00"
VERSION = 1
INT32 = 4  # the format's code for the type; it has no uint32
ID_TYPE = np.dtype("<i4")


def sequence_bytes(input_ids: np.ndarray) -> bytes:
    return input_ids.astype(ID_TYPE).tobytes()


def index_bytes(lengths: Sequence[int]) -> bytes:
    """Each sequence is a document of its own, so Megatron's shuffle keeps its images whole."""
    sizes = np.array(lengths, "<i8") * ID_TYPE.itemsize
    documents = np.arange(len(lengths) + 1, dtype="<i8")
    return b"".join(
        [
            struct.pack("<9sQBQQ", MAGIC, VERSION, INT32, len(lengths), len(documents)),
            np.array(lengths, "<i4").tobytes(),
            (sizes.cumsum() - sizes).tobytes(),
            documents.tobytes(),
        ]
    )
