"""The position table, resampled for each shape of grid."""

from __future__ import annotations

import math
from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor

from pipeline.model.patches import Grid


class PositionTables:
    """Keeps the tables used last, up to `max_bytes`. Not for two threads at once."""

    def __init__(self, table: Tensor, max_bytes: int = 256_000_000) -> None:
        side = math.isqrt(len(table))
        # Channels stay last in memory, which selects the kernel that suits thousands of them.
        self._square = table.view(1, side, side, -1).permute(0, 3, 1, 2)
        self._tables: OrderedDict[Grid, Tensor] = OrderedDict()
        self._max_bytes = max_bytes
        self.held_bytes = 0

    def __getitem__(self, grid: Grid) -> Tensor:
        """float32 [rows × columns, hidden]."""
        if grid in self._tables:
            self._tables.move_to_end(grid)
            return self._tables[grid]
        sampled = F.interpolate(self._square, grid, mode="bilinear", align_corners=False)
        table = self._tables[grid] = sampled.permute(0, 2, 3, 1).flatten(0, 2)
        self.held_bytes += table.nbytes
        while self.held_bytes > self._max_bytes:
            self.held_bytes -= self._tables.popitem(last=False)[1].nbytes
        return table
