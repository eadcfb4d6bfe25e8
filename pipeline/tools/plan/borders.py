"""The white borders with which img2dataset pads images to squares, unless it is told otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from pipeline.errors import SampleError, ShardError, StorageError
from pipeline.images.decode import ImageLimits, decode_image, is_image_field
from pipeline.shards.fields import look_up
from pipeline.shards.formats import read_samples
from pipeline.shards.naming import Shard
from pipeline.shards.sample import InputFile, ReadOptions, Sample
from pipeline.shards.sampling import spread
from pipeline.storage import Storage
from pipeline.threads import in_parallel

SHARDS, SAMPLES_IN_A_SHARD, BYTES_IN_A_SHARD = 8, 32, 8 << 20
WHITE = 250
"""JPEG darkens a border a little where it meets the picture."""
_SQUARES = ImageLimits(max_pixels=2048 * 2048, max_aspect=1)


def border_share(shards: Sequence[Shard], storage: Storage, options: ReadOptions) -> float:
    """The mean share of an image's area that is border, among the first samples of a few shards."""

    def read(shard: Shard) -> list[float]:
        shares = []
        with suppress(ShardError, StorageError), InputFile.open(storage, shard.file) as file:
            spent = 0
            for sample in islice(read_samples(file, options), SAMPLES_IN_A_SHARD):
                shares.append(_border_of(sample))
                if (spent := spent + sum(map(len, sample.fields.values()))) > BYTES_IN_A_SHARD:
                    break
        return shares

    shares = [share for part in in_parallel(read, spread(shards, SHARDS)) for share in part]
    return sum(shares) / (len(shares) or 1)


def _border_of(sample: Sample) -> float:
    """The original's size says where a border would lie. A cropped square has picture there."""
    width, height = (look_up(sample.fields, f"json.original_{n}") for n in ("width", "height"))
    data = next((data for name, data in sample.fields.items() if is_image_field(name)), None)
    if not (data and all(isinstance(side, int) and side > 0 for side in (width, height))):
        return 0.0
    try:
        pixels = np.asarray(decode_image(data, _SQUARES))
    except SampleError:
        return 0.0
    share = 1 - min(width, height) / max(width, height)
    lines = pixels if width > height else pixels.swapaxes(0, 1)
    depth = int(len(lines) * share / 2)
    is_white = depth and min(lines[:depth].mean(), lines[-depth:].mean()) >= WHITE
    return share if is_white else 0.0
