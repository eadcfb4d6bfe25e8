"""`shardtok status`: who is writing an output, and what it lacks. Nothing here writes."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from os import PathLike
from typing import Any, Literal, overload

from pipeline.derive.location import open_output
from pipeline.errors import ShardtokError, StorageError
from pipeline.execution.listings import removed_inputs
from pipeline.output.index import read_index
from pipeline.output.layout import Output
from pipeline.output.lease import BEAT_SECONDS, Holder, current_holder
from pipeline.output.manifest import read_manifest
from pipeline.output.records import from_mapping
from pipeline.output.recovery import left_out, receipt_of
from pipeline.output.state import OutputState, read_state
from pipeline.output.summary import Summary, summarize
from pipeline.output.table import read_table
from pipeline.storage import Storage, is_local, is_web, join
from pipeline.threads import in_parallel

log = logging.getLogger(__name__)

WATCH_SECONDS = 3 * BEAT_SECONDS
POLL_SECONDS = 0.25
LISTING_SECONDS = 4.0

Fate = Literal["skipped", "filtered"]
StorageOptions = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class StatusResult:
    """The keys of `shardtok status --json`."""

    output: str
    shards: Mapping[str, int]
    """Their `total`, and those that are `done`, `failed`, `pending` and, of the done, `stale`."""
    samples: Mapping[str, int]
    tokens: int
    failed: Sequence[Mapping[str, str]]
    skipped_by_reason: Mapping[str, int]
    filtered_by_reason: Mapping[str, int]
    counts: Mapping[str, int]
    settings: Mapping[str, Mapping[str, int]]
    input_gone: Sequence[str]
    inputs_listed: bool
    """If false, `input_gone` is what the last run saw, and no shard is known to be stale."""
    stale: Sequence[str]
    """The shards of a derived output that no longer match their source."""
    trash: Mapping[str, int]
    """Its `shards` and their `bytes`."""
    lease: Mapping[str, Any] | None
    """The run that holds the output: its `state`, `run`, `host`, `pid` and `progress`."""


@dataclass(frozen=True)
class Inspection:
    state: OutputState
    summary: Summary
    gone: GoneInputs
    watched: Watched | None

    def result(self) -> StatusResult:
        trash = [each for each in self.state.trash if each.is_whole]
        own = {
            "shards": {**self.summary.shards, "stale": len(self.gone.stale)},
            "input_gone": self.gone.shards,
            "inputs_listed": self.gone.unlisted is None,
            "stale": list(self.gone.stale),
            "trash": {"shards": len(trash), "bytes": sum(each.output_size for each in trash)},
            "lease": self.watched and self.watched.as_json(),
        }
        return from_mapping(StatusResult, self.summary.as_json() | own)


@overload
def status(
    output: str | PathLike[str], *, storage_options: StorageOptions | None = None
) -> StatusResult: ...


@overload
def status(
    output: str | PathLike[str],
    *,
    skipped: bool = False,
    filtered: bool = False,
    storage_options: StorageOptions | None = None,
) -> StatusResult | Iterator[dict[str, Any]]: ...


def status(
    output: str | PathLike[str],
    *,
    skipped: bool = False,
    filtered: bool = False,
    storage_options: StorageOptions | None = None,
) -> StatusResult | Iterator[dict[str, Any]]:
    """Does what `shardtok status` does. With `skipped` or `filtered`, it yields those samples.

    An output that cannot be opened raises ShardtokError.
    """
    place, inputs = open_output(output, storage_options)
    asked: dict[Fate, bool] = {"skipped": skipped, "filtered": filtered}
    if fates := [fate for fate in asked if asked[fate]]:
        return samples_left_out(read_state(place, read_manifest(place)), fates)
    return inspect_output(place, inputs).result()


def inspect_output(output: Output, inputs: Storage) -> Inspection:
    manifest = read_manifest(output)
    # First, so that the totals include what a run finishes while it is being watched.
    watched = watch_holder(output)
    state = read_state(output, manifest)
    gone, pending = find_gone_inputs(state, inputs), dict(state.ledger.pending)
    for name in gone.lost:
        pending[name] = pending[name].without_input(join(manifest.input_root, pending[name].source))
    return Inspection(state, summarize(state.with_pending(pending)), gone, watched)


@dataclass(frozen=True)
class Watched:
    holder: Holder
    state: Literal["alive", "silent", "dead"]
    """`dead` can be known only on the holder's own machine. Elsewhere it is `silent`."""

    def as_json(self) -> dict[str, Any]:
        holder = self.holder
        who = {"state": self.state, "run": holder.run, "host": holder.host, "pid": holder.pid}
        # A dead run's last rate would look like the current one.
        return {**who, "progress": dict(holder.progress) if self.state == "alive" else None}


def watch_holder(output: Output, seconds: float = WATCH_SECONDS) -> Watched | None:
    """None if nobody holds the lease. A holder counts as alive once we see it renew the lease."""
    first = holder = current_holder(output)
    deadline = time.monotonic() + seconds
    while holder is not None:
        if holder.is_known_dead:
            return Watched(holder, "dead")
        if holder != first:
            return Watched(holder, "alive")
        if time.monotonic() > deadline:
            return Watched(holder, "silent")
        time.sleep(POLL_SECONDS)
        holder = current_holder(output)
    return None


@dataclass(frozen=True)
class GoneInputs:
    shards: list[str]
    unlisted: str | None = None
    """Why the inputs could not be listed just now. `shards` is then what the last run saw."""
    lost: Sequence[str] = ()
    """Shards whose output is missing or damaged, and whose input is gone too."""
    stale: Sequence[str] = ()


def find_gone_inputs(
    state: OutputState, storage: Storage, seconds: float = LISTING_SECONDS
) -> GoneInputs:
    """Never fails or waits long, since an operator's machine often cannot reach the inputs."""
    known = sorted(state.ledger.input_gone & state.ledger.done.keys())
    answers = [GoneInputs(known, f"no answer within {seconds:g} s")]

    def look() -> None:
        try:
            answers.append(_compare(state, replace(storage, patience=0)))
        except ShardtokError as error:
            answers.append(GoneInputs(known, str(error).rstrip(".")))

    # A daemon, because a hung mount must not keep the command from ending.
    thread = threading.Thread(target=look, name="list inputs", daemon=True)
    thread.start()
    thread.join(seconds)
    return answers[-1]


def _compare(state: OutputState, storage: Storage) -> GoneInputs:
    root, ledger = state.manifest.input_root, state.ledger
    if not root:
        raise StorageError("the record of the input root is lost, until the next run")
    if is_web(root) and not state.manifest.is_derived:
        raise StorageError("a web server need not list its files")
    if is_local(root) and not os.path.isdir(root):
        raise StorageError(f"this machine has no folder {root}")
    if state.manifest.is_derived:
        return _compare_with_source(state)
    shards = {p.source: n for n, p in ledger.pending.items() if p.why in ("missing", "damaged")}
    shards |= {entry.source: name for name, entry in ledger.done.items()}
    gone = {shards[source] for source in removed_inputs(root, shards, storage, strict=True)}
    return GoneInputs(sorted(gone & ledger.done.keys()), lost=sorted(gone - ledger.done.keys()))


def _compare_with_source(state: OutputState) -> GoneInputs:
    source = state.output.beside(state.manifest.input_root)
    checksums = {row.url: row.sha256 for row in read_index(source.with_patience(0))}
    done = state.ledger.done

    def is_stale(name: str) -> bool:
        made_from = done[name].input_sha256 or receipt_of(state, name).input_sha256
        return made_from != checksums.get(done[name].source)

    gone = sorted(name for name in done if done[name].source not in checksums)
    return GoneInputs(gone, stale=sorted(compress(done, in_parallel(is_stale, done))))


def samples_left_out(state: OutputState, fates: Sequence[Fate]) -> Iterator[dict[str, Any]]:
    """In the order of the shards. Only the records of shards that have such samples are read."""
    shards = [
        shard
        for shard, entry in sorted(state.ledger.done.items())
        if any(entry.counts.get(fate) for fate in fates)
    ]
    for shard, receipt in zip(shards, in_parallel(partial(receipt_of, state), shards), strict=True):
        for fate in fates:
            rows, count = getattr(receipt, fate), receipt.counts.get(fate, 0)
            if len(rows) < count and (
                table := read_table(state.output, shard, receipt.table_sha256)
            ):
                rows = left_out(table, fate)
            if len(rows) < count:
                log.warning(
                    "Only %s of the %s samples of %s are listed: its sample table or its receipt "
                    "is lost, or it is being redone.",
                    *(f"{len(rows):,}", f"{count:,} {fate}", shard),
                )
            yield from ({"shard": shard, **row} for row in rows)
