"""Gives shards to one worker, and tells the tracker what became of them."""

from __future__ import annotations

import logging
import secrets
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
from pipeline.execution.tracker import Failure, Heartbeat, Tracker
from pipeline.execution.watchdog import AbandonedError
from pipeline.output.ledger import LedgerEntry
from pipeline.output.runs import RUN_COUNTS
from pipeline.shards.naming import Shard
from pipeline.storage import redact

log = logging.getLogger(__name__)

SHARDS_AT_ONCE = 2
"""While one is uploaded and the next is opened, the other keeps the device busy."""
FREE_REPLACEMENTS = 3
"""How often an input may be replaced in mid-read before that counts as a failure."""


class Runner:
    def __init__(
        self,
        worker: Worker,
        context: RunContext,
        tracker: Tracker,
        node: str,
        end_process: Callable[[], None] | None = None,
        logs: list[tuple[int, str]] | None = None,
    ) -> None:
        """Pass `end_process` only if something will start the worker again.

        The lines that are added to `logs` go to the driver.
        """
        self._worker, self._context, self._tracker = worker, context, tracker
        self._node, self._end_process = node, end_process
        self._id = secrets.token_hex(8)
        self._slots, self._queue = threading.Semaphore(SHARDS_AT_ONCE), threading.Lock()
        self._counting, self._reporting = threading.Lock(), threading.Lock()
        self._attempts: list[Attempt] = []
        self._totals: Counter[str] = Counter()
        self._counted_at = time.monotonic()
        self._logs = [] if logs is None else logs

    @property
    def attempts(self) -> list[Attempt]:
        return list(self._attempts)

    def run(self, index: int) -> None:
        """Tries a shard until it is done, or has failed for good."""
        while assignment := self._tracker.assign(index):
            shard, isolated = assignment
            with self._slot(alone=isolated):
                if not self._tracker.begin(index, self._id, self._node):
                    return
                outcome = self._try(index, shard, isolated)
            self.report()
            if outcome is None:
                return
            self._tracker.finish(index, self._id, outcome)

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

    def _try(self, index: int, shard: Shard, isolated: bool) -> LedgerEntry | Failure | None:
        """None if the attempt does not count, because the run or the worker is ending."""
        try:
            for _ in range(FREE_REPLACEMENTS):
                with suppress(ReplacedError):
                    return self._attempt(index, shard, isolated)
            return self._attempt(index, shard, isolated)
        except AbandonedError:
            pass
        except ShardError as error:
            return Failure(error.reason, error.detail, final=True)
        except (LeaseError, RefusedError, UsageError) as error:
            self._tracker.stop(error)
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

    def _attempt(self, index: int, shard: Shard, isolated: bool) -> LedgerEntry:
        def confirm() -> None:
            if not self._tracker.may_commit(index, self._id):
                raise AbandonedError

        attempt = Attempt(shard, isolated)
        with self._counting:
            self._count_active_time()
            self._attempts.append(attempt)
        try:
            return run_attempt(attempt, self._worker, self._context, self._node, confirm)
        finally:
            attempt.liveness.abandoned = True
            with self._counting:
                self._count_active_time()
                self._attempts.remove(attempt)
                self._totals.update(_amounts(attempt.stats))

    def _count_active_time(self) -> None:
        before, self._counted_at = self._counted_at, time.monotonic()
        if self._attempts:
            self._totals.update({"seconds:active": self._counted_at - before})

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
