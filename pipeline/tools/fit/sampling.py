"""A seeded sample of a corpus's images, spread over its shards."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from pipeline.errors import SampleError, ShardError
from pipeline.images.decode import decode_image, is_image_field
from pipeline.images.views import View
from pipeline.shards.read import read_samples
from pipeline.storage import Entry, Storage, redact

log = logging.getLogger(__name__)

_LEAST_FROM_A_SHARD = 8  # Opening a shard costs more than reading a few of its images.


def sample_images(
    shards: Sequence[Entry], count: int, view: View, patch_size: int, seed: int
) -> Iterator[np.ndarray]:
    """Up to `count` images under `view`: the first few of each shard, in a shuffled order."""
    chosen = random.Random(seed).sample(shards, len(shards))
    enough = math.ceil(count / _LEAST_FROM_A_SHARD)
    # The largest come last, so that they make up for what small ones lack.
    chosen[:enough] = sorted(chosen[:enough], key=lambda shard: shard.size)
    for place, shard in enumerate(chosen):
        if not count:
            return
        share = math.ceil(count / max(1, min(enough, len(chosen)) - place))
        for pixels in islice(_images_of(shard, view, patch_size), share):
            count -= 1
            yield pixels


def _images_of(shard: Entry, view: View, patch_size: int) -> Iterator[np.ndarray]:
    try:
        with Storage().open(shard) as stream:
            for sample in read_samples(stream):
                fields = () if sample.problem else filter(is_image_field, sample.fields)
                for field in fields:
                    try:
                        yield view.apply(decode_image(sample.fields[field]), patch_size)[0]
                    except SampleError as error:
                        log.warning("Skipped %s.%s: %s", sample.key, field, error)
    except ShardError as error:
        log.warning("Skipped the rest of %s: %s", redact(shard.url), error)
