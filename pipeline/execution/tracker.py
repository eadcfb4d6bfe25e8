"""Hands out shards and gathers progress. On Ray it is an actor, and outlives the workers.

A row of the Ray dataset entitles a worker to one shard, and the tracker says which. Ray resends a
dead worker's rows without limit, so a row that comes again means that its worker has died. A worker
that may not work waits with its row, which keeps Ray from sending it more, and a new row is made.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from typing import Any, Literal, TypeVar, cast

from pipeline.errors import ShardtokError, UsageError
from pipeline.execution.probes import ProbeCheck
from pipeline.execution.roster import SILENT_SECONDS, PoolSize, Roster
from pipeline.execution.schedule import Schedule, ShardHistory
from pipeline.execution.speeds import Speeds
from pipeline.execution.updates import Assignment, Failure, Heartbeat, Update, WorkerId
from pipeline.output.ledger import LedgerEntry
from pipeline.output.probe import Probe
from pipeline.shards.naming import Shard

SHARDS_AT_ONCE = 2
"""In a worker. While one is uploaded and the next is opened, the other keeps the device busy."""
DEAD_SECONDS = 120.0
"""A worker that is silent for this long loses its shards, even though its node lives."""
REMEMBERED_LINES = 10_000

F = TypeVar("F", bound=Callable[..., Any])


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
        probes: ProbeCheck,
        size: PoolSize,
        live_nodes: Callable[[], Collection[str]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.lock = threading.Lock()
        self._logs: list[tuple[int, str]] = []
        self._roster = Roster(size, lambda *line: self._logs.append(line), clock)
        self._schedule = Schedule(shards, failed_before, retries, self._roster, live_nodes)
        self._probes, self._speeds, self._live_nodes = probes, Speeds(), live_nodes
        self._rows: dict[int, int | None] = {}
        """Each row that a worker has shown, and the shard that it got last."""
        self._totals: dict[str, float] = defaultdict(float)
        self._heartbeats: dict[WorkerId, Heartbeat] = {}
        self._workers_lines: set[str] = set()
        self._causes_of_death: dict[WorkerId, Failure] = {}

    @_locked
    def starting(self, worker: WorkerId) -> bool:
        """Whether it is to load. If not, it is retired."""
        return self._roster.starting(worker)

    @_locked
    def start_failed(self, worker: WorkerId, error: ShardtokError) -> None:
        self._roster.start_failed(worker, error)

    @_locked
    def started(self, worker: WorkerId, probe: Probe | None) -> None:
        self._roster.started(worker)
        if probe:
            self._probes.offer(worker.name, probe)
        self._check_probes()

    @_locked
    def idle(self, worker: WorkerId) -> bool:
        """The heartbeat of a worker that has not loaded. Returns whether it is retired."""
        self._roster.heard(worker)
        return self._roster.is_retired(worker.name)

    @_locked
    def has_waiting_shards(self) -> bool:
        return bool(self._schedule.waiting) and not self._schedule.stop

    @_locked
    def rows_wanted(self, ahead: int) -> int | None:
        """How many rows should have been made by now, or None when no more will be needed."""
        if self._schedule.stop or self._schedule.finished:
            return None
        waiting = self._schedule.waiting
        # Rows that were on their way to a worker that is gone may never arrive.
        spare = SHARDS_AT_ONCE * self._roster.silent()
        return len(self._rows) + (min(ahead, waiting) + spare if waiting else 0)

    @_locked
    def assign(self, row: int, worker: WorkerId) -> Assignment | Literal["wait"] | None:
        """None when the row has had its shard, or no shard is left for it."""
        schedule, index = self._schedule, self._rows.setdefault(row, None)
        if (history := self._shard_of(row)) and history.running and history.holder != worker:
            self._record_death(history)
        if schedule.stop or (index is not None and index not in schedule.open):
            return None
        may_work = self._roster.may_work(worker) and not self._probes.is_undecided(worker.name)
        if (history := self._shard_of(row)) and not may_work:
            schedule.put_back(history)
        history = (history or schedule.take(worker)) if may_work else None
        self._rows[row] = history.index if history else None
        if history is None:
            return "wait" if schedule.waiting else None
        history.holder, history.row = worker, row
        return Assignment(schedule.shards[history.index], history.isolated)

    @_locked
    def begin(self, row: int, worker: WorkerId) -> bool:
        if history := self._held(row, worker):
            history.attempts += not history.running
            history.running = True
        return history is not None and not self._schedule.stop

    @_locked
    def may_commit(self, row: int, worker: WorkerId) -> bool:
        if self._schedule.stop or self._roster.is_retired(worker.name):
            return False
        return self._held(row, worker) is not None

    @_locked
    def finish(self, row: int, worker: WorkerId, outcome: LedgerEntry | Failure | None) -> None:
        """Without an outcome the attempt was abandoned, which counts against nobody."""
        if not (history := self._held(row, worker)):
            return
        if isinstance(outcome, LedgerEntry):
            self._schedule.succeed(history, worker, outcome)
        elif outcome:
            self._fail(history, worker, outcome, died=False)
        else:
            self._schedule.put_back(history)

    @_locked
    def dying(self, worker: WorkerId, failure: Failure) -> None:
        self._causes_of_death[worker] = failure

    @_locked
    def report(self, worker: WorkerId, heartbeat: Heartbeat) -> bool:
        """Whether the worker is to go on with the shards that it has."""
        before = self._heartbeats.get(worker, Heartbeat()).totals
        for name, amount in heartbeat.totals.items():
            self._totals[name] += amount - before.get(name, 0)
        self._heartbeats[worker] = heartbeat
        self._roster.heard(worker)
        self._speeds.add(worker.name, before, heartbeat.totals)
        for level, line in heartbeat.logs:
            self._log_once(level, line)
        return not self._schedule.stop and not self._roster.is_retired(worker.name)

    @_locked
    def stop(self, error: ShardtokError) -> None:
        self._stop(error)

    @_locked
    def poll(self) -> Update:
        schedule, at_work = self._schedule, self._roster.at_work()
        self._take_back_from_the_dead()
        self._check_probes()
        if not schedule.finished and (error := self._roster.hopeless()):
            self._stop(error)
        for name, how in self._speeds.newly_slow({worker.name for worker in at_work}):
            self._logs.append((logging.WARNING, f"The worker {name} is slow: {how}"))
        outcomes, logs, schedule.outcomes, self._logs = schedule.outcomes, self._logs, [], []
        return Update(
            outcomes,
            logs,
            dict(self._totals),
            bytes_done=sum(self._heartbeats.get(each, Heartbeat()).bytes_done for each in at_work),
            workers=sum(not self._probes.is_undecided(each.name) for each in at_work),
            loading=self._roster.loading(),
            stop=schedule.stop,
            finished=schedule.finished,
            probe=self._probes.take_unsaved(),
            retired=self._roster.retired,
            slow=dict(self._speeds.slow),
        )

    def _stop(self, error: ShardtokError) -> None:
        self._schedule.stop = self._schedule.stop or error

    def _shard_of(self, row: int) -> ShardHistory | None:
        index = self._rows.get(row)
        history = None if index is None else self._schedule.open.get(index)
        return history if history and history.row == row else None

    def _held(self, row: int, worker: WorkerId) -> ShardHistory | None:
        history = self._shard_of(row)
        return history if history and history.holder == worker else None

    def _check_probes(self) -> None:
        try:
            for name, error in self._probes.decide(self._roster.to_come()):
                self._roster.retire(name, error)
        except UsageError as error:
            self._stop(error)

    def _take_back_from_the_dead(self) -> None:
        """Ray resends a row only once it has a place for the actor, which may be never."""
        live = None
        for history in list(self._schedule.open.values()):
            if (
                history.holder
                and (silence := self._roster.silence(history.holder)) > SILENT_SECONDS
            ):
                live = self._live_nodes() if live is None else live
                if history.holder.node in live and silence < DEAD_SECONDS:
                    continue
                if history.running:
                    self._record_death(history)
                if history.holder and history.index in self._schedule.open:
                    self._schedule.put_back(history)

    def _record_death(self, history: ShardHistory) -> None:
        worker = cast(WorkerId, history.holder)
        if worker.node in self._live_nodes():
            died = Failure("crashed_worker", "the worker's process ended, by a crash or a kill")
            self._fail(history, worker, self._causes_of_death.get(worker, died), died=True)
        else:
            history.running = False
            self._note_retry(history, worker, "its node was lost")

    def _fail(self, history: ShardHistory, worker: WorkerId, failure: Failure, died: bool) -> None:
        self._schedule.fail(history, worker, failure, died)
        if history.index in self._schedule.open and not self._schedule.stop:
            self._note_retry(history, worker, failure.detail)

    def _note_retry(self, history: ShardHistory, worker: WorkerId, cause: str) -> None:
        self._totals["retries"] += 1
        line = (
            f"Trying {self._schedule.shards[history.index].name} again, after attempt "
            f"{history.attempts} on {worker.name}: {cause.rstrip('.')}."
        )
        self._logs.append((logging.WARNING, line))

    def _log_once(self, level: int, line: str) -> None:
        """Every worker logs the same lines when it starts."""
        if len(self._workers_lines) >= REMEMBERED_LINES:
            self._workers_lines.clear()
        if line not in self._workers_lines:
            self._workers_lines.add(line)
            self._logs.append((level, line))
