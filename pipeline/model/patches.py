"""From uint8 images to the rows of numbers that the encoder takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.model.config import Normalization

Grid = tuple[int, int]  # Rows and columns of patches.


def grid_of(image: np.ndarray, patch_size: int) -> Grid:
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        raise UsageError(
            f"An image must be uint8 [height, width, 3], not {image.dtype} {list(image.shape)}."
        )
    height, width, _ = image.shape
    if not image.size or height % patch_size or width % patch_size:
        raise UsageError(
            f"An image of {width}×{height} pixels cannot be cut into patches of {patch_size}. "
            f"Scale or crop it so that both sides are multiples of {patch_size}."
        )
    return height // patch_size, width // patch_size


def batches_within(
    images: Iterable[np.ndarray], patch_size: int, token_budget: int
) -> Iterator[list[np.ndarray]]:
    """Keeps the order. An image over the budget is a batch of its own."""
    batch: list[np.ndarray] = []
    used = 0
    for image in images:
        rows, columns = grid_of(image, patch_size)
        if batch and used + rows * columns > token_budget:
            yield batch
            batch, used = [], 0
        batch.append(image)
        used += rows * columns
    if batch:
        yield batch


def cut_patches(images: Sequence[np.ndarray], patch_size: int) -> tuple[Tensor, list[Grid]]:
    """uint8 [patches, row, column, channel], row by row and image by image."""
    grids = [grid_of(image, patch_size) for image in images]
    shape = sum(rows * columns for rows, columns in grids), patch_size, patch_size, 3
    patches = torch.empty(shape, dtype=torch.uint8, device="cpu")
    free = patches.numpy()
    for image, (rows, columns) in zip(images, grids, strict=True):
        # Channels stay last, so that the host copies whole rows; the device moves them later.
        tiles = image.reshape(rows, patch_size, columns, patch_size, 3).swapaxes(1, 2)
        free[: rows * columns].reshape(tiles.shape)[...] = tiles
        free = free[rows * columns :]
    return patches, grids


class Normalizer:
    """Turns what `cut_patches` gives into float32 [patches, channel × row × column]."""

    def __init__(self, normalization: Normalization, device: torch.device) -> None:
        def by_channel(values: tuple[float, ...]) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device).view(3, 1, 1)

        self._rescale = normalization.rescale_factor
        self._mean = by_channel(normalization.image_mean)
        self._std = by_channel(normalization.image_std)

    def __call__(self, patches: Tensor) -> Tensor:
        values = patches.permute(0, 3, 1, 2).contiguous().float()
        return values.mul_(self._rescale).sub_(self._mean).div_(self._std).flatten(1)
