"""Spherical k-means: clusters by cosine, the measure that the quantizer uses."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_POINTS = 4096


def spherical_kmeans(
    points: Tensor, count: int, rounds: int, seed: int, on_round: Callable[[int], None]
) -> Tensor:
    """`count` unit vectors, from unit `points` [n, dim]. The same seed gives the same result."""
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))
    centres = points[order[:count]]
    previous = None
    for done in range(rounds):
        cosines, owners = nearest(points, centres)
        if previous is not None and torch.equal(owners, previous):
            break
        previous = owners
        # Summed on the host, because a GPU adds in an order that differs from run to run.
        sums = torch.zeros(centres.shape).index_add_(0, owners.cpu(), points.cpu())
        centres = F.normalize(sums, dim=1).to(points.device)
        # A code that nothing chose starts again at one of the points that are served worst.
        (unused,) = (owners.bincount(minlength=count) == 0).nonzero(as_tuple=True)
        centres[unused] = points[cosines.argsort(stable=True)[: len(unused)]]
        on_round(done + 1)
    return centres


def nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """For each point, the highest cosine and the centre that has it."""
    best = [(chunk @ centres.T).max(1) for chunk in points.split(_CHUNK_POINTS)]
    return torch.cat([part.values for part in best]), torch.cat([part.indices for part in best])
