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
    """Ids [rows, columns], or latents [channels, rows, columns]."""
    values: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows and columns of its first grid. A sample without an image has none."""
        return next((grid.shape[-2:] for grid in self.grids.values()), ())

    def single(self) -> dict[str, Any]:
        values = {name: _as_tensor(value) for name, value in self.values.items()}
        grids = {n: torch.from_numpy(grid.astype(_type_of(grid))) for n, grid in self.grids.items()}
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
    shape = tuple(map(max, zip(*(grid.shape for grid in present.values()), strict=True)))
    padded = np.zeros((len(grids), *shape), _type_of(next(iter(present.values()))))
    mask = np.zeros((len(grids), *shape[-2:]), bool)
    for index, grid in present.items():
        rows, columns = grid.shape[-2:]
        padded[index, ..., :rows, :columns], mask[index, :rows, :columns] = grid, True
    return torch.from_numpy(padded), torch.from_numpy(mask)


def _type_of(grid: np.ndarray) -> type:
    return np.float32 if grid.dtype.kind == "f" else np.int64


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
