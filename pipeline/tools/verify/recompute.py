"""Tokenizes a few samples again from their inputs, and compares the ids."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from pipeline.errors import DataError, StorageError, UsageError
from pipeline.model.spec import EncoderSpec, ImageEncoder, LoadOptions
from pipeline.output.codec import StoredGrid, grid_kind, own_grids
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest
from pipeline.output.reader import open_shard
from pipeline.output.state import OutputState
from pipeline.resources import Resources
from pipeline.shards.sample import Sample
from pipeline.shards.sampling import draw_samples
from pipeline.storage import Storage
from pipeline.tokenize.encoders import encoder_for_output
from pipeline.tools import ShowProgress
from pipeline.tools.originals import find_originals, pixels_of
from pipeline.tools.verify.contents import Damage

LEAST_AGREEMENT = 0.5
"""Another precision changes a few ids in a hundred. Another image changes nearly all."""
LATENT_TOLERANCE = 0.05
"""A cell of latents agrees if its error is within this share of a typical cell's length."""


@dataclass
class Agreement:
    samples: int = 0
    identical_samples: int = 0
    tokens: int = 0
    equal_tokens: int = 0
    precision: str = ""
    unit: str = "ids"
    written_in: set[str] = field(default_factory=set)
    faults: list[Damage] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)
    """Why a shard's samples could not be compared."""

    def add(self, shard: str, key: str, equal: int, tokens: int) -> None:
        self.samples += 1
        self.identical_samples += equal == tokens
        self.tokens += tokens
        self.equal_tokens += equal
        if equal < LEAST_AGREEMENT * tokens and all(fault.name != shard for fault in self.faults):
            detail = f"only {equal:,} of the {tokens:,} {self.unit} of sample {key} came out again"
            self.faults.append(Damage(shard, "ids_differ", detail))


def find_encoder(output: Output, manifest: Manifest, model: str | None) -> EncoderSpec:
    if manifest.kind != "tokens":
        raise UsageError(
            f"{output} is of the kind {manifest.kind}. Use --recompute on the output of "
            "`shardtok run` that it was made from."
        )
    return encoder_for_output(str(output), manifest, model)


def recompute(
    state: OutputState,
    sizes: Mapping[str, int],
    count: int,
    spec: EncoderSpec,
    inputs: Storage,
    progress: ShowProgress,
) -> Agreement:
    """`sizes` has the number of samples in each shard that may be drawn from."""
    with spec.load(Resources(), LoadOptions(compile=False)) as encoder:
        unit = "latent cells" if spec.codebook_size is None else "ids"
        result = Agreement(precision=encoder.details["precision"], unit=unit)
        for shard, places in draw_samples(sizes, count).items():
            settings = state.ledger.done[shard].settings
            result.written_in.add(str(settings.get("precision", "an unknown precision")))
            try:
                grids = dict(_stored_grids(state, shard, places))
                for original in find_originals(state, shard, grids, inputs):
                    own = grids[original.key]
                    equal = sum(_equal_ids(grid, original, spec, encoder) for grid in own)
                    result.add(shard, original.key, equal, sum(grid.tokens for grid in own))
                    note = f"{result.samples:,} of {count:,} samples tokenized"
                    progress(result.samples, count, note)
            except (StorageError, DataError) as error:
                result.unread[shard] = str(error).rstrip(".")
    return result


def _stored_grids(
    state: OutputState, shard: str, places: set[int]
) -> Iterator[tuple[str, list[StoredGrid]]]:
    kind = grid_kind(state.manifest.codebook_size)
    with open_shard(state, shard) as reader:
        for place, sample in enumerate(islice(reader, max(places) + 1)):
            if place in places:
                yield sample.key, own_grids(sample.fields, state.manifest.recipe["views"], kind)


def _equal_ids(grid: StoredGrid, original: Sample, spec: EncoderSpec, encoder: ImageEncoder) -> int:
    if grid.source not in original.fields:
        return 0
    pixels = pixels_of(grid, original.fields[grid.source], spec.patch_size)
    (ids,) = encoder.encode_pixels([pixels]).ids
    if ids.shape != grid.ids.shape:
        return 0
    if spec.codebook_size is not None:
        return int((ids == grid.ids).sum())
    latents = ids.astype(np.float32)
    error, length = (np.square(each).sum((0, 1)) for each in (latents - grid.ids, latents))
    return int((error <= LATENT_TOLERANCE**2 * length.mean()).sum())
