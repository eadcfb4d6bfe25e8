"""Which worker gets which shard next, and when a shard is given up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from pipeline.errors import ShardtokError
from pipeline.execution.roster import Roster
from pipeline.execution.updates import Failure, WorkerId
from pipeline.output.ledger import LedgerEntry
from pipeline.shards.naming import Shard

FAILURES_AT_START = 8
FAILURES_LATER = 100
"""This many failures in a row for one reason stop the run: before any success, and after one.

Storage errors always have the lower limit, since each of them took many minutes.
"""
MACHINE_REASONS = {"access_denied", "missing_shard", "not_finite", "write_refused", "usage_error"}
"""Final failures that one machine's keys, mounts, GPU or disk may cause. Another worker tries."""
CURED_BY_ISOLATION = {"crashed_worker", "stalled", "out_of_memory"}
"""An isolated attempt may succeed after these on any worker, so its success blames none."""


@dataclass(frozen=True)
class _Failed:
    worker: WorkerId
    died: bool
    counts: bool
    """Against the shard's retries."""
    avoid: bool
    """Another worker is to try next."""


@dataclass
class ShardHistory:
    """Of a shard from its first assignment until it is settled."""

    index: int
    holder: WorkerId | None = None
    row: int | None = None
    running: bool = False
    isolated: bool = False
    failures: list[_Failed] = field(default_factory=list)
    attempts: int = 0


class Schedule:
    def __init__(
        self,
        shards: Sequence[Shard],
        failed_before: Collection[str],
        retries: int,
        roster: Roster,
        live_nodes: Callable[[], Collection[str]],
    ) -> None:
        self.shards = shards
        self.open: dict[int, ShardHistory] = {}
        self.outcomes: list[tuple[str, LedgerEntry | Failure]] = []
        self.stop: ShardtokError | None = None
        self._failed_before, self._retries = failed_before, retries
        self._roster, self._live_nodes = roster, live_nodes
        self._next = 0
        self._again: list[ShardHistory] = []
        self._failures_in_a_row: Counter[str] = Counter()
        self._any_done = False

    @property
    def waiting(self) -> int:
        return len(self._again) + len(self.shards) - self._next

    @property
    def finished(self) -> bool:
        return not self.waiting and not self.open

    def take(self, worker: WorkerId) -> ShardHistory | None:
        """A shard to try again that no other worker suits better, or else the plan's next."""
        others = self._roster.candidates() if self._again else []
        for history in self._again:
            if self._suits(history, worker, others):
                self._again.remove(history)
                return history
        if self._next == len(self.shards):
            return None
        history = self.open[self._next] = ShardHistory(self._next)
        self._next += 1
        return history

    def put_back(self, history: ShardHistory) -> None:
        history.holder, history.row, history.running = None, None, False
        self._again.append(history)

    def succeed(self, history: ShardHistory, worker: WorkerId, entry: LedgerEntry) -> None:
        self._settle(history, entry, worker)
        self._any_done = True
        self._failures_in_a_row.clear()

    def fail(self, history: ShardHistory, worker: WorkerId, failure: Failure, died: bool) -> None:
        """Afterwards the shard is settled, put back, or left with its row for an isolated attempt.

        Either of a worker's two shards may have killed it, so only an isolated death counts.
        """
        blames = history.isolated or failure.reason not in CURED_BY_ISOLATION
        history.failures.append(_Failed(worker, died, history.isolated or not died, blames))
        history.isolated |= died or failure.reason in CURED_BY_ISOLATION
        history.running = False
        if self._is_given_up(history, failure):
            self._give_up(history, failure)
        elif blames:
            self._roster.failed(worker, history.index, failure)
            self.put_back(history)
        elif not died:
            self.put_back(history)

    def _is_given_up(self, history: ShardHistory, failure: Failure) -> bool:
        if failure.final and failure.reason not in MACHINE_REASONS:
            return True
        # A spot node's processes may end before the node is known to be gone.
        live = self._live_nodes() if any(each.died for each in history.failures) else ()
        counted = [
            each.worker.name
            for each in history.failures
            if each.counts
            and not self._roster.is_retired(each.worker.name)
            and (not each.died or each.worker.node in live)
        ]
        if len(counted) <= (0 if failure.final else self._retries):
            return False
        untried = any(worker.name not in counted for worker in self._roster.usable())
        return len(set(counted)) > 1 or not (untried or self._roster.awaited())

    def _suits(self, history: ShardHistory, worker: WorkerId, others: list[WorkerId]) -> bool:
        """Those come first that have failed it least, and then those whose node has."""
        failed = [each.worker for each in history.failures if each.avoid]

        def rank(who: WorkerId) -> tuple[int, int]:
            return sum(w.name == who.name for w in failed), sum(w.node == who.node for w in failed)

        own = rank(worker)
        if own[0] and self._roster.awaited():
            return False
        return own == (0, 0) or not any(rank(other) < own for other in others)

    def _give_up(self, history: ShardHistory, failure: Failure) -> None:
        if failure.stop:
            self.stop = self.stop or failure.stop
            return
        self._settle(history, failure, None)
        if self.shards[history.index].name in self._failed_before:
            return
        self._failures_in_a_row[failure.reason] += 1
        count = self._failures_in_a_row[failure.reason]
        # Bad shards fail sooner than good ones finish, so a large pool needs more evidence.
        patient = self._any_done and failure.reason != "storage_error"
        enough = max(FAILURES_LATER if patient else FAILURES_AT_START, 2 * len(self.open))
        if count >= enough and not self.finished:
            self.stop = self.stop or ShardtokError(
                f"{count} shards in a row failed with {failure.reason}: "
                f"{failure.detail.rstrip('.')}. A rerun tries the others first."
            )

    def _settle(
        self, history: ShardHistory, outcome: LedgerEntry | Failure, finished_by: WorkerId | None
    ) -> None:
        del self.open[history.index]
        self.outcomes.append((self.shards[history.index].name, outcome))
        self._roster.settled(history.index, finished_by)
