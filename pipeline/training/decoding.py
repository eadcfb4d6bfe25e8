"""Turns a stored sample into the values that a trainer gets."""

from __future__ import annotations

import numpy as np

from pipeline.errors import UsageError
from pipeline.output.codec import (
    GRID,
    LATENTS,
    LOSS_MASK,
    SEQUENCE_ARRAYS,
    find_view,
    grid_kind,
    grid_names,
    pick_view,
    read_array,
    scale_latents,
)
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest
from pipeline.output.reader import changed_shard
from pipeline.shards.fields import decode_field
from pipeline.shards.sample import Sample
from pipeline.training.batching import Decoded
from pipeline.training.shuffling import derive_seed


class SampleDecoder:
    def __init__(self, output: Output, manifest: Manifest, view: str | None) -> None:
        self._output, self._recipe = output, manifest.recipe
        self._packed = manifest.kind == "packed"
        self.kind = GRID if self._packed else grid_kind(manifest.codebook_size)
        if self._packed and view is not None:
            raise UsageError(f"{output} is packed, and so has one view. Leave view out.")
        self._view = (
            None if self._packed else find_view(manifest.recipe["views"], view, str(output))
        )

    def decode(self, shard: str, sample: Sample, seed: int) -> Decoded:
        """Latents are drawn by `seed` and the sample's name, so whoever reads it draws the same."""
        fields = pick_view(sample.fields, self._view, self.kind)
        arrays = [*SEQUENCE_ARRAYS] if self._packed else []
        if self._packed and f"{LOSS_MASK}.npy" in fields:
            arrays.append(LOSS_MASK)
        try:
            grids = {name: read_array(fields, name) for name in grid_names(fields, self.kind)}
            values = {name: read_array(fields, name) for name in arrays}
        except ValueError:  # A whole shard's checksum is known only at its end.
            raise changed_shard(self._output.path(shard), "damaged") from None
        if self.kind == LATENTS:
            grids = {
                name: self._draw(stored, derive_seed(seed, shard, sample.key, name))
                for name, stored in grids.items()
            }
        taken = {f"{name}.npy" for name in (*grids, *values)}
        values |= {n: decode_field(n, data) for n, data in fields.items() if n not in taken}
        # A caption that was saved as `.TXT` is found under `txt` too, as `pack` finds it.
        if "TXT" in values:
            values.setdefault("txt", values["TXT"])
        return Decoded(grids, values | {"__key__": sample.key, "__shard__": shard})

    def _draw(self, stored: np.ndarray, seed: int) -> np.ndarray:
        drawn = stored[0].astype(np.float32)
        if len(stored) > 1:
            drawn += stored[1] * np.random.default_rng(seed).standard_normal(
                drawn.shape, np.float32
            )
        return scale_latents(drawn, self._recipe["model_config"])
