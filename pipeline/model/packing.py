"""Where the images of a packed batch begin and end, as attention kernels need to know it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch import Tensor

_STEADY_TOKENS = 512
_STEADY_IMAGES = 16


@dataclass(frozen=True)
class Packing:
    runs: tuple[tuple[int, int], ...]  # (images, tokens in each), for neighbours of one length.
    offsets: Tensor  # int32 [images + 1], on the device.
    longest: int  # No image is longer.
    filler: int  # Tokens after the last image, which attend only to each other.


def pack(lengths: Sequence[int], device: torch.device, steady: bool = False) -> Packing:
    """`steady` rounds up the tokens, the images and the longest, so that few shapes ever occur."""
    filler = -sum(lengths) % _STEADY_TOKENS if steady else 0
    filled = [*lengths, filler] if filler else lengths
    runs = tuple((len(list(run)), length) for length, run in groupby(filled))
    bounds, longest = [0, *accumulate(filled)], max(filled)
    if steady:
        slots = max(_STEADY_IMAGES, 1 << len(lengths).bit_length())
        bounds += bounds[-1:] * (slots - len(filled))
        longest += -longest % _STEADY_TOKENS
    offsets = torch.tensor(bounds, dtype=torch.int32, device="cpu")
    if device.type == "cuda":  # A copy from pageable memory may wait for the device.
        offsets = offsets.pin_memory()
    return Packing(runs, offsets.to(device, non_blocking=True), longest, filler)
