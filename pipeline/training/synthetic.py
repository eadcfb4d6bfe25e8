"""Random pairs that cost next to nothing, to tell a slow loader from a slow model."""

from __future__ import annotations

import random
import string
from collections.abc import Iterator
from itertools import count

import torch

from pipeline.training.shuffling import derive_seed

OFFSETS = 2**20


def synthetic_pairs(
    like: torch.Tensor, seed: int, start: int
) -> Iterator[tuple[torch.Tensor, str]]:
    """Images of the shape and type of `like`, each with a caption."""
    # Drawing each image afresh would be too slow to feed a GPU, so they are cut from one noise.
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(like.numel() + OFFSETS, generator=generator).to(like.dtype)
    for position in count(start):
        draws = random.Random(derive_seed(seed, position))
        offset = draws.randrange(OFFSETS)
        image = noise[offset : offset + like.numel()].view(like.shape).clone()
        yield image, " ".join(draws.choices(string.ascii_lowercase, k=4))
