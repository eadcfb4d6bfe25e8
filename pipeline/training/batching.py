"""Joins samples, whose fields and shapes may differ, into a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Decoded:
    """A sample in NumPy's types. Tensors are made once, for a whole batch."""

    grids: dict[str, np.ndarray]
    values: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows and columns of its first grid. A sample without an image has none."""
        return next((grid.shape[-2:] for grid in self.grids.values()), ())

    def single(self) -> dict[str, Any]:
        values = {name: _as_tensor(value) for name, value in self.values.items()}
        grids = {name: torch.from_numpy(ids.astype(np.int64)) for name, ids in self.grids.items()}
        return values | grids


def collate(samples: Sequence[Decoded]) -> dict[str, Any]:
    batch = {
        name: _join([sample.values.get(name) for sample in samples])
        for name in dict.fromkeys(name for sample in samples for name in sample.values)
    }
    for name in dict.fromkeys(name for sample in samples for name in sample.grids):
        batch[name], batch[f"{name}.mask"] = _pad([sample.grids.get(name) for sample in samples])
    return batch


def _pad(grids: Sequence[np.ndarray | None]) -> tuple[torch.Tensor, torch.Tensor]:
    present = {index: grid for index, grid in enumerate(grids) if grid is not None}
    rows, columns = map(max, zip(*(grid.shape for grid in present.values()), strict=True))
    ids = np.zeros((len(grids), rows, columns), np.int64)
    mask = np.zeros(ids.shape, bool)
    for index, grid in present.items():
        place = index, slice(grid.shape[0]), slice(grid.shape[1])
        ids[place], mask[place] = grid, True
    return torch.from_numpy(ids), torch.from_numpy(mask)


def _join(values: list[Any]) -> Any:
    """A tensor of arrays that are all alike, or of integers; else a list."""
    first = values[0]
    if _is_numeric(first) and all(
        _is_numeric(value) and (value.shape, value.dtype) == (first.shape, first.dtype)
        for value in values
    ):
        return _as_tensor(np.stack(values))
    if all(type(value) is int and abs(value) < 2**63 for value in values):
        return torch.tensor(values)
    return [_as_tensor(value) for value in values]


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.char in "?bBhHiIlLqQefdFD"


def _as_tensor(value: Any) -> Any:
    if not _is_numeric(value):
        return value
    # Few of torch's operators take these unsigned types, and no embedding does.
    wide = value.dtype.char in "HI"
    return torch.from_numpy(value.astype(np.int64 if wide else value.dtype.newbyteorder("=")))
