"""Gives shards to one worker, and tells the tracker what became of them."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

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
from pipeline.execution.attempt import AbandonedError, Attempt
from pipeline.execution.committing import carry_out
from pipeline.execution.task import Orders, Worker
from pipeline.execution.tracker import Fault, Pulse, Tracker
from pipeline.output.commit import Spool
from pipeline.output.layout import KINDS
from pipeline.output.ledger import Tally
from pipeline.shards.naming import Shard
from pipeline.storage import redact

log = logging.getLogger(__name__)

SHARDS_AT_ONCE = 2
"""While one is put and the next is opened, the other keeps the device busy."""
FREE_REPLACEMENTS = 3
_REPORTED_COUNTS = ("images", "tokens", "written", "skipped", "filtered")


class Runner:
    def __init__(
        self,
        worker: Worker,
        orders: Orders,
        tracker: Tracker,
        node: str,
        end_process: Callable[[], None] | None = None,
        logs: list[tuple[int, str]] | None = None,
    ) -> None:
        """Where `end_process` is given, something starts the worker again.

        The lines that are added to `logs` go to the driver.
        """
        self._worker, self._orders, self._tracker = worker, orders, tracker
        self._node, self._end_process = node, end_process
        self._id = secrets.token_hex(8)
        self._places, self._door = threading.Semaphore(SHARDS_AT_ONCE), threading.Lock()
        self._books, self._reporting = threading.Lock(), threading.Lock()
        self._attempts: list[Attempt] = []
        self._totals: Counter[str] = Counter()
        self._counted_at = time.monotonic()
        self._logs = [] if logs is None else logs

    @property
    def attempts(self) -> list[Attempt]:
        return list(self._attempts)

    def run(self, index: int) -> None:
        """Tries a shard until the tracker has settled it."""
        while assignment := self._tracker.assign(index):
            shard, careful = assignment
            with self._place(alone=careful):
                if not self._tracker.begin(index, self._id, self._node):
                    return
                outcome = self._try(index, shard, careful)
            self.report()
            if outcome is None:
                return
            self._tracker.finish(index, self._id, outcome)

    def report(self) -> None:
        with self._reporting:
            with self._books:
                self._count_active_time()
                totals, attempts = self._totals.copy(), self.attempts
            for attempt in attempts:
                totals.update(_amounts(attempt))
            logs = [self._logs.pop(0) for _ in range(len(self._logs))]
            pulse = Pulse(totals, sum(attempt.bytes_done for attempt in attempts), logs)
            if not self._tracker.report(self._id, pulse):
                for attempt in attempts:
                    attempt.abandoned = True

    def die(self, fault: Fault) -> None:
        if self._end_process is None:
            self._tracker.stop(ShardtokError(fault.detail))
            return
        with suppress(Exception):
            self._tracker.dying(self._id, fault)
        self._end_process()

    def _try(self, index: int, shard: Shard, careful: bool) -> Tally | Fault | None:
        """None if the attempt is not to be judged, because the run or the worker is ending."""
        try:
            for _ in range(FREE_REPLACEMENTS):
                with suppress(ReplacedError):
                    return self._attempt(index, shard, careful)
            return self._attempt(index, shard, careful)
        except AbandonedError:
            pass
        except ShardError as error:
            return Fault(error.reason, error.detail, final=True)
        except (LeaseError, RefusedError, UsageError) as error:
            self._tracker.stop(error)
        except DeviceError as error:
            self.die(Fault("device_error", str(error)))
        except StorageError as error:
            return Fault("storage_error", str(error))
        except MemoryError as error:
            return Fault("out_of_memory", str(error) or "the worker ran out of memory")
        except Exception as error:
            log.debug("%s failed", shard.name, exc_info=True)
            return Fault("worker_error", redact(f"{type(error).__name__}: {error}"))
        return None

    def _attempt(self, index: int, shard: Shard, careful: bool) -> Tally:
        def ask_tracker() -> None:
            if not self._tracker.may_commit(index, self._id):
                raise AbandonedError

        with closing(Spool(KINDS[self._orders.task.kind], shard.name)) as spool:
            attempt = Attempt(shard, spool, careful)
            with self._books:
                self._count_active_time()
                self._attempts.append(attempt)
            try:
                return carry_out(attempt, self._worker, self._orders, self._node, ask_tracker)
            finally:
                attempt.abandoned = True
                with self._books:
                    self._count_active_time()
                    self._attempts.remove(attempt)
                    self._totals.update(_amounts(attempt))

    def _count_active_time(self) -> None:
        before, self._counted_at = self._counted_at, time.monotonic()
        if self._attempts:
            self._totals.update({"seconds:active": self._counted_at - before})

    @contextmanager
    def _place(self, alone: bool) -> Iterator[None]:
        places = SHARDS_AT_ONCE if alone else 1
        with self._door:
            for _ in range(places):
                self._places.acquire()
        try:
            yield
        finally:
            self._places.release(places)


def _amounts(attempt: Attempt) -> dict[str, float]:
    counts: dict[str, float] = {name: attempt.counts[name] for name in _REPORTED_COUNTS}
    return counts | {f"seconds:{stage}": amount for stage, amount in dict(attempt.seconds).items()}
