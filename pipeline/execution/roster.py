"""Which workers there are, and which of them may take work.

A failure alone does not show whether the worker or the shard is at fault. So it is a strike against
the worker, which is proven when another worker finishes that shard. A worker's own success clears
its strikes. With three it pauses, and with three proven ones it is retired.
"""

from __future__ import annotations

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from pipeline.errors import ShardtokError, UsageError
from pipeline.execution.updates import Failure, WorkerId

STRIKES = 3
FAILED_STARTS = 3
PASSING_REASONS = {"storage_error", "access_denied", "missing_shard", "write_refused"}
"""These say nothing against a worker's results, and may end by themselves."""
RETRY_SECONDS = 600.0
"""After this long, a worker that was retired for such a reason, or could not start, tries again."""
SILENT_SECONDS = 10.0
GONE_SECONDS = 30.0
"""A silent worker counts as present for this long, which gives Ray the time to restart it."""
ARRIVAL_SECONDS = 60.0
LOADING_SECONDS = 600.0
"""How long others wait for the processes of the first pool to appear, and for one to load."""
REPLACEMENT_SECONDS = 900.0
"""How long a pool that can grow waits for another node, once all its workers are retired."""
MOST_REPLACEMENTS = 3


@dataclass(frozen=True)
class PoolSize:
    first: int = 1
    """The workers for which there is room at the start."""
    most: int = 1
    can_grow: bool = False


@dataclass
class _Process:
    worker: WorkerId
    began_at: float
    heard_at: float
    loading: bool
    loaded: bool = False


@dataclass(frozen=True)
class _Retirement:
    cause: ShardtokError
    until: float


@dataclass
class _Strikes:
    open: dict[int, Failure] = field(default_factory=dict)
    """By shard, until another worker's attempt shows whose fault it was."""
    proven: list[Failure] = field(default_factory=list)


class Roster:
    def __init__(
        self,
        size: PoolSize,
        say: Callable[[int, str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._size, self._say, self._now = size, say, clock
        self._processes: dict[str, _Process] = {}
        """The latest of each actor."""
        self._strikes: defaultdict[str, _Strikes] = defaultdict(_Strikes)
        self._failed_starts: Counter[str] = Counter()
        self._retirements: dict[str, _Retirement] = {}
        self._first_seen_at = self._stranded_at = math.inf
        self._any_loaded = False

    def starting(self, worker: WorkerId) -> bool:
        """Whether it is to load."""
        now, before = self._now(), self._processes.get(worker.actor)
        self._first_seen_at = min(self._first_seen_at, now)
        if before and before.loading and before.worker.node == worker.node:
            cause = "its process ended while it loaded, perhaps for lack of memory"
            self.start_failed(before.worker, ShardtokError(cause))
        may_load = not self.is_retired(worker.name)
        self._processes[worker.actor] = _Process(worker, now, now, loading=may_load)
        return may_load

    def started(self, worker: WorkerId) -> None:
        process = self._processes[worker.actor]
        process.loading, process.loaded, self._any_loaded = False, True, True
        del self._failed_starts[worker.name]

    def start_failed(self, worker: WorkerId, error: ShardtokError) -> None:
        self._processes[worker.actor].loading = False
        self._failed_starts[worker.name] += 1
        cause = f"could not start: {str(error).rstrip('.')}."
        if isinstance(error, UsageError):
            self.retire(worker.name, error, RETRY_SECONDS)
        elif self._failed_starts[worker.name] >= FAILED_STARTS:
            self.retire(worker.name, ShardtokError(f"it {cause}"), RETRY_SECONDS)
        else:
            self._say(logging.WARNING, f"The worker {worker.name} {cause} It tries again.")

    def heard(self, worker: WorkerId) -> None:
        if process := self._process_of(worker):
            process.heard_at = self._now()

    def silence(self, worker: WorkerId) -> float:
        """Seconds since this process was heard of, or since it was replaced."""
        latest = self._processes[worker.actor]
        return self._now() - (latest.heard_at if latest.worker == worker else latest.began_at)

    def failed(self, worker: WorkerId, shard: int, failure: Failure) -> None:
        self._strikes[worker.name].open[shard] = failure

    def settled(self, shard: int, finished_by: WorkerId | None) -> None:
        """Without `finished_by` the shard was given up, and so speaks against no worker."""
        if finished_by:
            self._strikes.pop(finished_by.name, None)
        for name, strikes in list(self._strikes.items()):
            if (failure := strikes.open.pop(shard, None)) and finished_by:
                strikes.proven.append(failure)
            if len(strikes.proven) >= STRIKES:
                self._retire_for(name, strikes.proven)

    def retire(self, name: str, cause: ShardtokError, seconds: float = math.inf) -> None:
        self._strikes.pop(name, None)
        if not self.is_retired(name):
            self._retirements[name] = _Retirement(cause, self._now() + seconds)
            span = f" for {seconds / 60:g} minutes" if seconds < math.inf else ""
            self._say(logging.WARNING, f"The worker {name} is retired{span}: {cause}")

    def is_retired(self, name: str) -> bool:
        return name in self._retirements and self._now() < self._retirements[name].until

    @property
    def retired(self) -> dict[str, str]:
        return {n: str(each.cause) for n, each in self._retirements.items() if self.is_retired(n)}

    def usable(self) -> list[WorkerId]:
        """The workers that are not retired, and are at work or soon will be."""
        return [each.worker for each in self._present() if not self.is_retired(each.worker.name)]

    def awaited(self) -> int:
        """Workers of the first pool whose processes have not appeared yet."""
        in_time = self._now() < self._first_seen_at + ARRIVAL_SECONDS
        return max(0, self._size.first - len(self._processes)) if in_time else 0

    def to_come(self) -> int:
        loading = (each for each in self.usable() if not self._processes[each.actor].loaded)
        return self.awaited() + len({each.name for each in loading})

    def may_work(self, worker: WorkerId) -> bool:
        process = self._process_of(worker)
        if not process or not process.loaded or self.is_retired(worker.name):
            return False
        return not self._is_suspect(worker) or not (self.awaited() or self._unsuspected())

    def candidates(self) -> list[WorkerId]:
        """Those that a shard can wait for. If all are suspect, the fault is not a worker's."""
        return self._unsuspected() or self.usable()

    def at_work(self) -> list[WorkerId]:
        return [
            each.worker
            for each in self._heard_within(SILENT_SECONDS)
            if each.loaded and not self.is_retired(each.worker.name)
        ]

    def loading(self) -> int:
        return sum(each.loading for each in self._heard_within(GONE_SECONDS))

    def silent(self) -> int:
        return len(self._processes) - len(self._heard_within(SILENT_SECONDS))

    def hopeless(self) -> ShardtokError | None:
        """Why the run cannot go on, if every worker is retired and no other is to be expected."""
        names = [each.worker.name for each in self._present()] if self._retirements else []
        if not names or self.awaited() or not all(map(self.is_retired, names)):
            self._stranded_at = math.inf
            return None
        self._stranded_at = min(self._stranded_at, self._now())
        cause = self._retirements[names[0]].cause
        if isinstance(cause, UsageError) and not self._any_loaded:
            return cause  # A mistake in the job.
        may_be_replaced = (
            self._size.can_grow
            and len(names) < min(self._size.most, MOST_REPLACEMENTS)
            and self._now() < self._stranded_at + REPLACEMENT_SECONDS
        )
        kind = UsageError if isinstance(cause, UsageError) else ShardtokError
        return None if may_be_replaced else kind(f"no worker can work. {names[0]}: {cause}")

    def _retire_for(self, name: str, failures: list[Failure]) -> None:
        last = failures[-1]
        cause = ShardtokError(
            f"it failed {len(failures)} shards in a row that other workers then finished, the last "
            f"with {last.reason}: {last.detail.rstrip('.')}."
        )
        may_pass = all(failure.reason in PASSING_REASONS for failure in failures)
        self.retire(name, cause, RETRY_SECONDS if may_pass else math.inf)

    def _is_suspect(self, worker: WorkerId) -> bool:
        strikes = self._strikes.get(worker.name)
        return bool(strikes and strikes.open and len(strikes.open) + len(strikes.proven) >= STRIKES)

    def _unsuspected(self) -> list[WorkerId]:
        return [worker for worker in self.usable() if not self._is_suspect(worker)]

    def _process_of(self, worker: WorkerId) -> _Process | None:
        process = self._processes.get(worker.actor)
        return process if process and process.worker == worker else None

    def _present(self) -> list[_Process]:
        return [
            each
            for each in self._heard_within(GONE_SECONDS)
            if not each.loading or self._now() < each.began_at + LOADING_SECONDS
        ]

    def _heard_within(self, seconds: float) -> list[_Process]:
        since = self._now() - seconds
        return [each for each in self._processes.values() if each.heard_at > since]
