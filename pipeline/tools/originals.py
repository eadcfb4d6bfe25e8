"""The input samples from which an output's samples were made."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from pipeline.errors import NotFoundError, ReplacedError, ShardError
from pipeline.images.decode import ImageLimits
from pipeline.output.survey import Survey
from pipeline.shards.read import Sample, read_samples
from pipeline.storage import Storage, join

NO_LIMITS = ImageLimits(1 << 62, math.inf, allow_truncated=True)
"""For images that have passed the limits of their run, whatever those were."""
_MEMBER_BYTES = 2 << 30


def find_originals(
    survey: Survey, shard: str, keys: Collection[str], inputs: Storage, most_bytes: float = math.inf
) -> Iterator[Sample]:
    """Reads the shard's input up to the last of `keys`, or for about `most_bytes`.

    An input that has changed raises. If hashing it would exceed `most_bytes`, its size must do.
    """
    tally = survey.ledger.done[shard]
    url = join(survey.dataset.input_root, tally.source)
    file = inputs.stat(url)
    if file is None:
        raise NotFoundError(f"there is no {url}")
    is_same = file.version == tally.input_version
    if not is_same and file.size == tally.input_size:
        receipt = survey.receipt(shard)
        is_same = file.size > most_bytes or bool(
            receipt and inputs.sha256(file) == receipt.input_sha256
        )
    if not is_same:
        raise ReplacedError(f"{url} has changed since it was tokenized")
    wanted = set(keys)
    with inputs.open(file) as stream:
        for sample in read_samples(stream, max_member_bytes=_MEMBER_BYTES, allow_truncated=True):
            if sample.key in wanted:
                wanted.remove(sample.key)
                yield sample
            if not wanted or stream.tell() > most_bytes:
                return
    raise ShardError("missing_sample", f"{url} has no sample {min(wanted)}")
