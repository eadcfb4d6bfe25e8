"""The samples that are not in an output, from its receipts."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pipeline.output.survey import Survey, in_parallel

log = logging.getLogger(__name__)

Fate = Literal["skipped", "filtered"]


def samples_left_out(survey: Survey, fates: Sequence[Fate]) -> Iterator[dict[str, Any]]:
    """In the order of the shards. Only receipts that have such samples are read."""
    shards = [
        shard
        for shard, tally in sorted(survey.ledger.done.items())
        if any(tally.counts.get(fate) for fate in fates)
    ]
    for shard, receipt in zip(shards, in_parallel(survey.receipt, shards), strict=True):
        if receipt is None:
            log.warning("%s is left out: it is being redone, or its receipt is damaged.", shard)
            continue
        for fate in fates:
            yield from ({"shard": shard, **row} for row in getattr(receipt, fate))
