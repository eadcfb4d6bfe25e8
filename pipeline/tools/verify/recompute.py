"""Tokenizes a few samples again from their inputs, and compares the ids."""

from __future__ import annotations

import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

from pipeline.errors import DataError, StorageError, UsageError
from pipeline.images.decode import decode_image
from pipeline.images.views import parse_views
from pipeline.model.source import ModelSource, locate_model
from pipeline.output.layout import Dataset, Output
from pipeline.output.survey import Survey
from pipeline.shards.read import Sample, read_samples
from pipeline.storage import Storage
from pipeline.tools.grids import Grid, own_grids
from pipeline.tools.originals import NO_LIMITS, find_originals
from pipeline.tools.verify.contents import Fault

if TYPE_CHECKING:
    from pipeline.model.engine import Engine

ENOUGH_SHARDS = 32
"""A sample is reached by reading its input from the start, so the samples share few shards."""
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
    faults: list[Fault] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)
    """Why a shard's samples could not be compared."""


def find_model(output: Output, dataset: Dataset, model: str | None) -> ModelSource:
    if dataset.kind != "tokens":
        raise UsageError(
            f"{output} is of the kind {dataset.kind}. Use --recompute on the output of "
            "`shardtok run` that it was made from."
        )
    try:
        source = locate_model(model or dataset.models["model"]["name"])
    except UsageError as error:
        raise error if model else UsageError(f"{error} --model says where it is now.") from None
    config = json.loads(json.dumps(source.config.describe()))
    if config != dataset.recipe["model_config"] or source.digest() != dataset.recipe["weights"]:
        raise UsageError(
            f"{source.name} is not the model that wrote {output}. Pass --model with the weights "
            f"sha256:{dataset.recipe['weights'][:12]} and their own configuration."
        )
    return source


def recompute(
    survey: Survey,
    sizes: Mapping[str, int],
    count: int,
    model: ModelSource,
    inputs: Storage,
    progress: Callable[[float, float, str], None],
) -> Agreement:
    """`sizes` has the number of samples in each shard that may be drawn from."""
    from pipeline.model.engine import Engine

    engine = Engine(model, compile=False)
    result = Agreement(precision=engine.precision)
    for shard, places in _draw(sizes, count).items():
        settings = json.loads(survey.ledger.done[shard].profile)["settings"]
        result.written_in.add(str(settings.get("precision", "an unknown precision")))
        try:
            grids = dict(_stored_grids(survey, shard, places))
            for original in find_originals(survey, shard, grids, inputs):
                _compare(engine, shard, original, grids[original.key], result)
                progress(
                    result.samples, count, f"{result.samples:,} of {count:,} samples tokenized"
                )
        except (StorageError, DataError) as error:
            result.unread[shard] = str(error).rstrip(".")
    return result


def _draw(sizes: Mapping[str, int], count: int) -> dict[str, set[int]]:
    shards = random.sample(list(sizes), len(sizes))
    ends = list(accumulate(sizes[shard] for shard in shards))
    total = next((end for end in ends[ENOUGH_SHARDS - 1 :] if end >= count), sum(sizes.values()))
    drawn, number = defaultdict(set), 0
    for place in sorted(random.sample(range(total), min(count, total))):
        while place >= ends[number]:
            number += 1
        drawn[shards[number]].add(ends[number] - 1 - place)
    return drawn


def _stored_grids(survey: Survey, shard: str, places: set[int]) -> Iterator[tuple[str, list[Grid]]]:
    views, file = parse_views(survey.dataset.recipe["views"]), survey.files[shard][shard]
    with survey.output.storage.open(file) as stream:
        samples = read_samples(stream, max_member_bytes=file.size)
        for place, sample in zip(range(max(places) + 1), samples, strict=False):
            if place in places:
                yield sample.key, own_grids(sample.fields, views)


def _compare(
    engine: Engine, shard: str, original: Sample, grids: list[Grid], result: Agreement
) -> None:
    equal = 0
    for grid in grids:
        if grid.source in original.fields:
            image = decode_image(original.fields[grid.source], NO_LIMITS)
            pixels, _ = grid.view.apply(image, engine.config.patch_size)
            (ids,) = engine.encode_pixels([pixels]).ids
            equal += int((ids == grid.ids).sum()) if ids.shape == grid.ids.shape else 0
    tokens = sum(grid.ids.size for grid in grids)
    result.samples += 1
    result.identical_samples += equal == tokens
    result.tokens += tokens
    result.equal_tokens += equal
    if equal < LEAST_AGREEMENT * tokens and all(fault.name != shard for fault in result.faults):
        detail = f"only {equal:,} of the {tokens:,} ids of sample {original.key} came out again"
        result.faults.append(Fault(shard, "ids_differ", detail))
