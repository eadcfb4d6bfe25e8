"""Pictures of token ids and of latents: one coloured cell for each patch."""

from __future__ import annotations

import numpy as np
from PIL import Image

# Multiples of these spread evenly over the unit cube, so neighbouring ids differ in colour.
_STEPS = np.array([0.6180339887, 0.7548776662, 0.5698402910])


def token_map(ids: np.ndarray, cell: int = 1, palette: np.ndarray | None = None) -> Image.Image:
    """An RGB picture of `ids` [rows, columns], with `cell` pixels for each side of a patch.

    `palette` is uint8 [codes, 3]. Without it an id has the same arbitrary colour in every picture.
    """
    if palette is None:
        hue_saturation_value = (0, 110, 130) + ids[..., None] * _STEPS % 1 * (255, 120, 125)
        data = hue_saturation_value.astype(np.uint8).tobytes()
        picture = Image.frombytes("HSV", (ids.shape[1], ids.shape[0]), data).convert("RGB")
    else:
        picture = Image.fromarray(palette[ids])
    return picture.resize((picture.width * cell, picture.height * cell), Image.Resampling.NEAREST)


def grid_map(grid: np.ndarray) -> Image.Image:
    """For a grid as it is stored. Latents are coloured by the principal axes of their means."""
    if grid.ndim == 2:
        return token_map(grid)
    channels, rows, columns = grid.shape[1:]
    cells = np.nan_to_num(grid[0].astype(np.float32)).reshape(channels, -1).T
    return token_map(np.arange(len(cells)).reshape(rows, columns), 1, codebook_palette(cells))


def codebook_palette(codebook: np.ndarray) -> np.ndarray:
    """Gives similar codes similar colours, by their ranks along the three principal axes."""
    centred = codebook - codebook.mean(0)
    axes = np.linalg.svd(centred, full_matrices=False)[2]
    axes = axes[np.arange(3) % len(axes)]
    ranks = np.stack([np.searchsorted(np.sort(each), each) for each in axes @ centred.T], 1)
    return (20 + 225 * ranks / len(codebook)).astype(np.uint8)
