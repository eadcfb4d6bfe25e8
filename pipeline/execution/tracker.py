"""Counts attempts and gathers progress. On Ray it is an actor, and outlives the workers.

Ray resends a dead worker's shards without limit. So a request for a shard that has an open attempt
means that its worker has died. Either of the worker's two shards may have crashed it, so that
attempt is not counted. The next one is isolated: it runs alone, and its crash does count, unless
the whole node was lost.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, cast

from pipeline.errors import ShardtokError, UsageError
from pipeline.output.ledger import LedgerEntry
from pipeline.shards.naming import Shard

FAILURES_AT_START = 8
FAILURES_LATER = 100
"""This many failures in a row for one reason stop the run: before any success, and after one.

Storage errors always have the lower limit, since each of them took many minutes.
"""
FAILED_STARTS = 3
SILENT_SECONDS = 10.0

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Failure:
    """Why an attempt failed. A `final` one is not retried."""

    reason: str
    detail: str
    final: bool = False


@dataclass(frozen=True)
class Heartbeat:
    """A worker's report of itself."""

    totals: Mapping[str, float]
    """Since it started: counts, and seconds by stage under `seconds:STAGE`."""
    bytes_done: int
    """Of the shards that it has in flight."""
    logs: Sequence[tuple[int, str]] = ()


@dataclass(frozen=True)
class Update:
    """For the driver. `outcomes` and `logs` are those since it last asked."""

    outcomes: Sequence[tuple[str, LedgerEntry | Failure]] = ()
    logs: Sequence[tuple[int, str]] = ()
    totals: Mapping[str, float] = field(default_factory=dict)
    bytes_done: int = 0
    workers: int = 0
    loading: int = 0
    stop: ShardtokError | None = None
    waiting_for: str = ""
    """Added by the executor while no worker runs."""


@dataclass
class _History:
    open: tuple[str, str] | None = None
    """The worker and the node of the attempt in flight."""
    isolated: bool = False
    errors: int = 0
    deaths: list[str] = field(default_factory=list)
    """The nodes on which an isolated attempt died."""


def _locked(method: F) -> F:
    @wraps(method)
    def call(self: Tracker, *arguments: Any) -> Any:
        with self.lock:
            return method(self, *arguments)

    return cast(F, call)


class Tracker:
    def __init__(
        self,
        shards: Sequence[Shard],
        failed_before: Collection[str],
        retries: int,
        live_nodes: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self.lock = threading.Lock()
        self._shards, self._failed_before = shards, failed_before
        self._retries, self._live_nodes = retries, live_nodes
        self._histories: defaultdict[int, _History] = defaultdict(_History)
        self._settled: set[int] = set()
        self._outcomes: list[tuple[str, LedgerEntry | Failure]] = []
        self._logs: list[tuple[int, str]] = []
        self._totals: dict[str, float] = defaultdict(float)
        self._heartbeats: dict[str, tuple[float, Heartbeat]] = {}
        self._causes_of_death: dict[str, Failure] = {}
        self._starting: dict[str, str] = {}
        self._failed_starts = self._reached = 0
        self._failures_in_a_row: Counter[str] = Counter()
        self._any_done = False
        self._stop: ShardtokError | None = None

    @_locked
    def starting(self, actor: str, node: str) -> None:
        if self._starting.get(actor) == node:
            self._start_failed("its process ended while it loaded, perhaps for lack of memory")
        self._starting[actor] = node

    @_locked
    def started(self, actor: str, failure: ShardtokError | None) -> None:
        self._starting.pop(actor, None)
        # Once a worker has run, the job is valid, so the failure is this node's.
        if isinstance(failure, UsageError) and not self._heartbeats:
            self._stop = self._stop or failure
        elif failure:
            self._start_failed(str(failure).rstrip("."))
        else:
            self._failed_starts = 0

    @_locked
    def assign(self, index: int) -> tuple[Shard, bool] | None:
        """The shard and whether to isolate it, or None if nothing is left to do."""
        self._reached = max(self._reached, index + 1)
        if self._stop or index in self._settled:
            return None
        history = self._histories[index]
        if history.open:
            self._record_death(index, history, *history.open)
        return None if index in self._settled else (self._shards[index], history.isolated)

    @_locked
    def reached(self) -> int:
        """How far down the list of shards the workers have come."""
        return self._reached

    @_locked
    def begin(self, index: int, worker: str, node: str) -> bool:
        if self._stop or index in self._settled:
            return False
        self._histories[index].open = worker, node
        return True

    @_locked
    def may_commit(self, index: int, worker: str) -> bool:
        return not self._stop and self._holds(index, worker)

    @_locked
    def finish(self, index: int, worker: str, outcome: LedgerEntry | Failure) -> None:
        if not self._holds(index, worker):
            return
        history = self._histories[index]
        history.open = None
        if isinstance(outcome, LedgerEntry) or outcome.final:
            self._settle(index, outcome)
        else:
            history.errors += 1
            history.isolated |= outcome.reason == "out_of_memory"
            self._retry_or_fail(index, history, outcome)

    @_locked
    def dying(self, worker: str, failure: Failure) -> None:
        self._causes_of_death[worker] = failure

    @_locked
    def report(self, worker: str, heartbeat: Heartbeat) -> bool:
        """Whether the worker is to go on."""
        before = self._heartbeats[worker][1].totals if worker in self._heartbeats else {}
        for name, amount in heartbeat.totals.items():
            self._totals[name] += amount - before.get(name, 0)
        self._heartbeats[worker] = time.monotonic(), heartbeat
        self._logs += heartbeat.logs
        return not self._stop

    @_locked
    def stop(self, error: ShardtokError) -> None:
        self._stop = self._stop or error

    @_locked
    def poll(self) -> Update:
        outcomes, logs, self._outcomes, self._logs = self._outcomes, self._logs, [], []
        live = self._live_heartbeats()
        read = sum(heartbeat.bytes_done for heartbeat in live)
        loading = len(self._starting)
        return Update(outcomes, logs, dict(self._totals), read, len(live), loading, self._stop)

    def _holds(self, index: int, worker: str) -> bool:
        history = self._histories.get(index)
        return bool(history and history.open and history.open[0] == worker)

    def _live_heartbeats(self) -> list[Heartbeat]:
        now = time.monotonic()
        return [
            heartbeat for at, heartbeat in self._heartbeats.values() if now - at < SILENT_SECONDS
        ]

    def _start_failed(self, cause: str) -> None:
        self._failed_starts += 1
        self._logs.append((logging.WARNING, f"A worker could not start: {cause}."))
        if self._failed_starts >= FAILED_STARTS and not self._live_heartbeats():
            self._stop = self._stop or ShardtokError(f"no worker can start: {cause}.")

    def _record_death(self, index: int, history: _History, worker: str, node: str) -> None:
        history.open = None
        if worker in self._heartbeats:
            self._heartbeats[worker] = -SILENT_SECONDS, self._heartbeats[worker][1]
        live = self._live_nodes()
        if node not in live:
            self._note_retry(index, "its node was lost")
            return
        died = Failure("crashed_worker", "the worker's process ended, by a crash or a kill")
        if history.isolated:
            history.deaths.append(node)
        history.isolated = True
        # A spot node's processes may end before the node is known to be gone.
        history.deaths = [each for each in history.deaths if each in live]
        self._retry_or_fail(index, history, self._causes_of_death.get(worker, died))

    def _retry_or_fail(self, index: int, history: _History, failure: Failure) -> None:
        if history.errors + len(history.deaths) > self._retries:
            self._settle(index, failure)
        else:
            self._note_retry(index, failure.detail)

    def _note_retry(self, index: int, cause: str) -> None:
        self._totals["retries"] += 1
        self._logs.append(
            (logging.WARNING, f"Trying {self._shards[index].name} again: {cause.rstrip('.')}.")
        )

    def _settle(self, index: int, outcome: LedgerEntry | Failure) -> None:
        name = self._shards[index].name
        self._settled.add(index)
        del self._histories[index]
        self._outcomes.append((name, outcome))
        if isinstance(outcome, LedgerEntry):
            self._any_done = True
            self._failures_in_a_row.clear()
        elif name not in self._failed_before:
            self._failures_in_a_row[outcome.reason] += 1
            self._stop_if_all_fail(outcome, self._failures_in_a_row[outcome.reason])

    def _stop_if_all_fail(self, failure: Failure, count: int) -> None:
        # Bad shards fail sooner than good ones finish, so a large pool needs more evidence.
        patient = self._any_done and failure.reason != "storage_error"
        enough = max(FAILURES_LATER if patient else FAILURES_AT_START, 2 * len(self._histories))
        if count >= enough and len(self._settled) < len(self._shards):
            self._stop = self._stop or ShardtokError(
                f"{count} shards in a row failed with {failure.reason}: "
                f"{failure.detail.rstrip('.')}. A rerun tries the others first."
            )
