"""`shardtok status`: who is writing an output, and what it lacks. Nothing here writes."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pipeline.errors import ShardtokError, StorageError
from pipeline.execution.listings import removed_inputs
from pipeline.output.layout import Output
from pipeline.output.lease import BEAT_SECONDS, Holder, current_holder
from pipeline.output.state import OutputState
from pipeline.storage import Storage, is_local, is_web
from pipeline.threads import in_parallel

log = logging.getLogger(__name__)

WATCH_SECONDS = 3 * BEAT_SECONDS
POLL_SECONDS = 0.25
LISTING_SECONDS = 4.0

Fate = Literal["skipped", "filtered"]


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


def find_gone_inputs(
    state: OutputState, storage: Storage, seconds: float = LISTING_SECONDS
) -> GoneInputs:
    """Never fails or waits long, since an operator's machine often cannot reach the inputs."""
    known = sorted(state.ledger.input_gone & state.ledger.done.keys())
    answers = [GoneInputs(known, f"no answer within {seconds:g} s")]

    def look() -> None:
        try:
            answers.append(GoneInputs(_absent(state, replace(storage, patience=0))))
        except ShardtokError as error:
            answers.append(GoneInputs(known, str(error).rstrip(".")))

    # A daemon, because a hung mount must not keep the command from ending.
    thread = threading.Thread(target=look, name="list inputs", daemon=True)
    thread.start()
    thread.join(seconds)
    return answers[-1]


def _absent(state: OutputState, storage: Storage) -> list[str]:
    root = state.manifest.input_root
    if is_web(root):
        raise StorageError("a web server need not list its files")
    if is_local(root) and not os.path.isdir(root):
        raise StorageError(f"this machine has no folder {root}")
    shards = {entry.source: shard for shard, entry in state.ledger.done.items()}
    return sorted(shards[source] for source in removed_inputs(root, shards, storage, strict=True))


def samples_left_out(state: OutputState, fates: Sequence[Fate]) -> Iterator[dict[str, Any]]:
    """In the order of the shards. Only receipts that have such samples are read."""
    shards = [
        shard
        for shard, entry in sorted(state.ledger.done.items())
        if any(entry.counts.get(fate) for fate in fates)
    ]
    for shard, receipt in zip(shards, in_parallel(state.receipt, shards), strict=True):
        if receipt is None:
            log.warning("%s is left out: it is being redone, or its receipt is damaged.", shard)
            continue
        for fate in fates:
            yield from ({"shard": shard, **row} for row in getattr(receipt, fate))
