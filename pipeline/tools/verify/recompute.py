"""Tokenizes a few samples again from their inputs, and compares the ids."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from pipeline.errors import DataError, StorageError, UsageError
from pipeline.model.families import locate_encoder
from pipeline.model.spec import EncoderSpec, ImageEncoder, LoadOptions
from pipeline.output.codec import StoredGrid, own_grids
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest
from pipeline.output.reader import open_shard
from pipeline.output.state import OutputState
from pipeline.resources import Resources
from pipeline.shards.sample import Sample
from pipeline.shards.sampling import draw_samples
from pipeline.storage import Storage
from pipeline.tools import ShowProgress
from pipeline.tools.originals import find_originals, pixels_of
from pipeline.tools.verify.contents import Damage

LEAST_AGREEMENT = 0.5
"""Another precision changes a few ids in a hundred. Another image changes nearly all."""


@dataclass
class Agreement:
    samples: int = 0
    identical_samples: int = 0
    tokens: int = 0
    equal_tokens: int = 0
    precision: str = ""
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
            detail = f"only {equal:,} of the {tokens:,} ids of sample {key} came out again"
            self.faults.append(Damage(shard, "ids_differ", detail))


def find_encoder(output: Output, manifest: Manifest, model: str | None) -> EncoderSpec:
    if manifest.kind != "tokens":
        raise UsageError(
            f"{output} is of the kind {manifest.kind}. Use --recompute on the output of "
            "`shardtok run` that it was made from."
        )
    try:
        spec = locate_encoder(model or manifest.models["model"]["name"])
    except UsageError as error:
        raise error if model else UsageError(f"{error} --model says where it is now.") from None
    config = json.loads(json.dumps(spec.describe()))
    if config != manifest.recipe["model_config"] or spec.digest() != manifest.recipe["weights"]:
        raise UsageError(
            f"{spec.name} is not the model that wrote {output}. Pass --model with the weights "
            f"sha256:{manifest.recipe['weights'][:12]} and their own configuration."
        )
    return spec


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
        result = Agreement(precision=encoder.details["precision"])
        for shard, places in draw_samples(sizes, count).items():
            settings = state.ledger.done[shard].settings
            result.written_in.add(str(settings.get("precision", "an unknown precision")))
            try:
                grids = dict(_stored_grids(state, shard, places))
                for original in find_originals(state, shard, grids, inputs):
                    own = grids[original.key]
                    equal = sum(_equal_ids(grid, original, spec, encoder) for grid in own)
                    result.add(shard, original.key, equal, sum(grid.ids.size for grid in own))
                    note = f"{result.samples:,} of {count:,} samples tokenized"
                    progress(result.samples, count, note)
            except (StorageError, DataError) as error:
                result.unread[shard] = str(error).rstrip(".")
    return result


def _stored_grids(
    state: OutputState, shard: str, places: set[int]
) -> Iterator[tuple[str, list[StoredGrid]]]:
    with open_shard(state, shard) as reader:
        for place, sample in enumerate(islice(reader, max(places) + 1)):
            if place in places:
                yield sample.key, own_grids(sample.fields, state.manifest.recipe["views"])


def _equal_ids(grid: StoredGrid, original: Sample, spec: EncoderSpec, encoder: ImageEncoder) -> int:
    if grid.source not in original.fields:
        return 0
    pixels = pixels_of(grid, original.fields[grid.source], spec.patch_size)
    (ids,) = encoder.encode_pixels([pixels]).ids
    return int((ids == grid.ids).sum()) if ids.shape == grid.ids.shape else 0
