"""The grids that a run made in a sample, and the input fields that they came from."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.images.views import View
from pipeline.training.fields import GRID, grid_names, read_npy


@dataclass(frozen=True)
class Grid:
    name: str
    view: View
    source: str
    """The input's field."""
    geometry: Mapping[str, Any]
    ids: np.ndarray


def own_grids(fields: Mapping[str, bytes], views: Sequence[View]) -> list[Grid]:
    """Leaves out grids that were copied from the input. ValueError if one is malformed."""
    grids = []
    for name in grid_names(fields):
        try:
            geometry = json.loads(fields[f"{name}.json"])
            source = str(geometry["source"])
        except (ValueError, TypeError, KeyError):
            continue
        for view in views:
            stems = source.rpartition(".")[0], source
            names = (".".join(filter(None, (stem, view.name, GRID))).lower() for stem in stems)
            if name.lower() in names:
                grids.append(Grid(name, view, source, geometry, _read(name, fields)))
                break
    return grids


def _read(name: str, fields: Mapping[str, bytes]) -> np.ndarray:
    try:
        ids = read_npy(fields[f"{name}.npy"])
    except Exception:  # NumPy's parser raises many types on a damaged header
        raise ValueError(f"{name}.npy is not an array") from None
    if ids.ndim != 2 or ids.dtype.kind != "u" or not ids.size:
        raise ValueError(f"{name}.npy is not a grid of unsigned ids")
    return ids
