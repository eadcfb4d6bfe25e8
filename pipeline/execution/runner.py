"""Gives shards to one worker, and tells the tracker what became of them."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pipeline.errors import (
    DeviceError,
    LeaseError,
    RefusedError,
    ReplacedError,
    ShardError,
    ShardtokError,
    StorageError,
    UsageError,
)
from pipeline.execution.attempt import Attempt, run_attempt
from pipeline.execution.stats import FATES, ShardStats
from pipeline.execution.task import RunContext, Worker
from pipeline.execution.tracker import SHARDS_AT_ONCE, Tracker
from pipeline.execution.updates import Assignment, Failure, Heartbeat, WorkerId
from pipeline.execution.watchdog import AbandonedError
from pipeline.output.ledger import LedgerEntry
from pipeline.output.runs import RUN_COUNTS
from pipeline.shards.naming import Shard
from pipeline.storage import redact

log = logging.getLogger(__name__)

WAIT_SECONDS = 0.25
FREE_REPLACEMENTS = 3
"""How often an input may be replaced in mid-read before that counts as a failure."""


def await_assignment(tracker: Tracker, row: int, worker: WorkerId) -> Assignment | None:
    while not isinstance(answer := tracker.assign(row, worker), Assignment | None):
        time.sleep(WAIT_SECONDS)
    return answer


def start_error(error: Exception) -> ShardtokError:
    """Whatever a worker raised while it started, in a form that the driver can take."""
    if isinstance(error, ShardtokError):
        return error
    return ShardtokError(redact(f"{type(error).__name__}: {error}"))


class Runner:
    def __init__(
        self,
        worker: Worker,
        context: RunContext,
        tracker: Tracker,
        identity: WorkerId,
        end_process: Callable[[], None] | None = None,
        logs: list[tuple[int, str]] | None = None,
    ) -> None:
        """Pass `end_process` only if something will start the worker again.

        The lines that are added to `logs` go to the driver.
        """
        self._worker, self._context, self._tracker = worker, context, tracker
        self._id, self._end_process = identity, end_process
        self._slots, self._queue = threading.Semaphore(SHARDS_AT_ONCE), threading.Lock()
        self._counting, self._reporting = threading.Lock(), threading.Lock()
        self._attempts: list[Attempt] = []
        self._totals: Counter[str] = Counter()
        self._counted_at = time.monotonic(), time.process_time()
        self._logs = [] if logs is None else logs

    @property
    def attempts(self) -> list[Attempt]:
        return list(self._attempts)

    def start(self) -> None:
        """Tells the tracker that the worker is ready, with its probe if it has that method."""
        probe = getattr(self._worker, "probe", lambda: None)()
        self._tracker.started(self._id, probe)

    def run(self, row: int) -> None:
        """Makes attempts until one shard is done or given up, or none is left."""
        while assignment := await_assignment(self._tracker, row, self._id):
            with self._slot(alone=assignment.isolated):
                if not self._tracker.begin(row, self._id):
                    continue
                outcome = self._try(row, assignment.shard, assignment.isolated)
            self.report()
            self._tracker.finish(row, self._id, outcome)

    def report(self) -> None:
        with self._reporting:
            with self._counting:
                self._count_active_time()
                totals, attempts = self._totals.copy(), self.attempts
            for attempt in attempts:
                totals.update(_amounts(attempt.stats))
            logs = [self._logs.pop(0) for _ in range(len(self._logs))]
            heartbeat = Heartbeat(
                totals, sum(attempt.stats.bytes_done for attempt in attempts), logs
            )
            if not self._tracker.report(self._id, heartbeat):
                self.abandon()

    def abandon(self) -> None:
        for attempt in self.attempts:
            attempt.liveness.abandoned = True

    def die(self, failure: Failure) -> None:
        if self._end_process is None:
            self._tracker.stop(ShardtokError(failure.detail))
            return
        with suppress(Exception):
            self._tracker.dying(self._id, failure)
        self._end_process()

    def _try(self, row: int, shard: Shard, isolated: bool) -> LedgerEntry | Failure | None:
        """None if the attempt does not count, because the run is ending or the worker retired."""
        try:
            for _ in range(FREE_REPLACEMENTS):
                with suppress(ReplacedError):
                    return self._attempt(row, shard, isolated)
            return self._attempt(row, shard, isolated)
        except AbandonedError:
            pass
        except ShardError as error:
            return Failure(error.reason, error.detail, final=True)
        except LeaseError as error:
            self._tracker.stop(error)
        except RefusedError as error:
            return Failure("write_refused", str(error), final=True, stop=error)
        except UsageError as error:
            return Failure("usage_error", str(error), final=True, stop=error)
        except DeviceError as error:
            self.die(Failure("device_error", str(error)))
        except StorageError as error:
            return Failure("storage_error", str(error))
        except MemoryError as error:
            return Failure("out_of_memory", str(error) or "the worker ran out of memory")
        except Exception as error:
            log.debug("%s failed", shard.name, exc_info=True)
            return Failure("worker_error", redact(f"{type(error).__name__}: {error}"))
        return None

    def _attempt(self, row: int, shard: Shard, isolated: bool) -> LedgerEntry:
        def confirm() -> None:
            if not self._tracker.may_commit(row, self._id):
                raise AbandonedError

        attempt = Attempt(shard, isolated)
        with self._counting:
            self._count_active_time()
            self._attempts.append(attempt)
        try:
            return run_attempt(attempt, self._worker, self._context, self._id.node, confirm)
        finally:
            attempt.liveness.abandoned = True
            with self._counting:
                self._count_active_time()
                self._attempts.remove(attempt)
                self._totals.update(_amounts(attempt.stats))

    def _count_active_time(self) -> None:
        before, self._counted_at = self._counted_at, (time.monotonic(), time.process_time())
        if self._attempts:
            wall, cpu = (now - then for now, then in zip(self._counted_at, before, strict=True))
            self._totals.update({"seconds:active": wall, "cpu_seconds": cpu})

    @contextmanager
    def _slot(self, alone: bool) -> Iterator[None]:
        slots = SHARDS_AT_ONCE if alone else 1
        with self._queue:
            for _ in range(slots):
                self._slots.acquire()
        try:
            yield
        finally:
            self._slots.release(slots)


def _amounts(stats: ShardStats) -> dict[str, float]:
    counts: dict[str, float] = {name: stats.counts[name] for name in (*RUN_COUNTS, *FATES)}
    return counts | {f"seconds:{stage}": amount for stage, amount in dict(stats.seconds).items()}
