"""Finds the shard that holds a key, without reading any tar."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from pipeline.errors import UsageError
from pipeline.output.state import OutputState
from pipeline.output.table import SampleRow, read_rows, valid_text
from pipeline.threads import in_parallel
from pipeline.wording import counted, some

MOST_TABLES, MOST_SAMPLES = 1000, 1_000_000
"""A larger output is searched only in the shards whose number starts the key."""

log = logging.getLogger(__name__)


def split_key(state: OutputState, key: str, shard: str | None) -> tuple[str, str | None]:
    """The key and, if the user named one, its finished shard. Lists write both as `SHARD:KEY`."""
    stem, colon, rest = key.partition(".tar:")
    if shard is None and colon:
        shard, key = stem + ".tar", rest
    if shard is None:
        return key, None
    name, ledger = shard.removesuffix(".tar") + ".tar", state.ledger
    if name in ledger.done:
        return key, name
    if name in ledger.pending:
        raise UsageError(f"{name} of {state.output} is not finished. `shardtok status` says why.")
    raise UsageError(
        f"{state.output} has no shard {name}. Its shards are {some(sorted(ledger.done)) or 'none'}."
    )


def rows_of(state: OutputState, shard: str, key: str) -> list[SampleRow]:
    key = valid_text(key)
    return [row for row in read_rows(state, shard) if valid_text(row.key) == key]


def shard_of_sample(state: OutputState, key: str) -> str:
    shards = _finished(state)
    if len(shards) == 1:
        return shards[0]
    numbered = [shard for shard in shards if _is_numbered_like(shard, key)]
    counts = state.ledger.counts()
    samples = sum(counts[fate] for fate in ("written", "skipped", "filtered", "removed"))
    is_small = len(shards) <= MOST_TABLES and samples <= MOST_SAMPLES
    searched = shards if is_small else numbered[:MOST_TABLES]
    results = in_parallel(lambda shard: rows_of(state, shard, key), searched)
    found = [shard for shard, rows in zip(searched, results, strict=True) if rows]
    if len(found) > 1:
        raise UsageError(
            f"{len(found):,} shards have a sample {key}: {some(found)}. Choose one with --shard."
        )
    if likely := found or [shard for shard in numbered if shard not in state.tables]:
        return likely[0]
    if unlisted := [shard for shard in shards if shard not in state.tables]:
        raise UsageError(
            f"The sample {key} cannot be looked up, because {state.output} lacks the sample "
            f"tables of {counted(len(unlisted), 'shard')}. Name its shard with --shard."
        )
    if not is_small:
        raise UsageError(
            f"{state.output} is too large to be searched for {key}. Name its shard with --shard. "
            "A query over the output's sample tables, the .parquet files, finds that shard."
        )
    raise UsageError(f"No finished shard of {state.output} has a sample {key}. Check the key.")


def shard_of_sequence(state: OutputState, key: str) -> str:
    """Every shard numbers its sequences from 0, so this takes the first that has enough."""
    shards, done = _finished(state), state.ledger.done
    if len(shards) == 1:
        return shards[0]
    number = sequence_number(key)
    having = [
        s for s in shards if number is not None and number < done[s].counts.get("sequences", 0)
    ]
    if not having:
        raise UsageError(
            f"No shard of {state.output} has a sequence {key}. To see the sequence that holds a "
            "sample, pass the sample's key, and name its shard with --shard."
        )
    if len(having) > 1:
        log.warning(
            "%s have a sequence with this number, and this is the one in %s. "
            "Choose another with --shard.",
            *(counted(len(having), "shard"), having[0]),
        )
    return having[0]


def sequence_number(key: str) -> int | None:
    """Leading zeros may be left out. A key that is longer than a sequence's is a sample's."""
    return int(key) if key.isascii() and key.isdigit() and len(key) <= 6 else None


def _finished(state: OutputState) -> Sequence[str]:
    if not state.ledger.done:
        raise UsageError(f"{state.output} has no finished shard. See `shardtok status`.")
    return sorted(state.ledger.done)


def _is_numbered_like(shard: str, key: str) -> bool:
    """img2dataset starts each key with the number of its shard."""
    number = shard.rpartition("/")[2].removesuffix(".tar")
    return number.isdigit() and key.startswith(number)
