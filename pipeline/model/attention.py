"""Full attention within each image of a packed batch, by the fastest kernel that works."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packing:
    """Where the images of a batch begin and end."""

    runs: tuple[tuple[int, int], ...]  # (images, tokens in each), for neighbours of one length.
    longest: int
    offsets: Tensor  # int32 [images + 1], on the device.

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> Packing:
        runs = tuple((len(list(run)), length) for length, run in groupby(lengths))
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        if device.type == "cuda":  # A copy from pageable memory would wait for the device.
            offsets = offsets.pin_memory()
        return Packing(runs, max(lengths), offsets.to(device, non_blocking=True))


@dataclass(frozen=True)
class Attention:
    name: str
    run: Callable[[Tensor, Packing], Tensor]  # [tokens, 3, heads, dim] to [tokens, heads, dim].


def sdpa(qkv: Tensor, packing: Packing) -> Tensor:
    outputs = []
    parts = qkv.split([images * length for images, length in packing.runs])
    for part, run in zip(parts, packing.runs, strict=True):
        q, k, v = part.unflatten(0, run).permute(2, 0, 3, 1, 4)
        outputs.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


SDPA = Attention("sdpa", sdpa)


def choose_attention(device: torch.device, dtype: torch.dtype, heads: int, dim: int) -> Attention:
    return SDPA
