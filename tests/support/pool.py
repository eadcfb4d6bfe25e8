"""A real tracker with a clock of the test's, and workers that do what the test says."""

import itertools

from pipeline.execution.probes import ProbeCheck
from pipeline.execution.roster import PoolSize
from pipeline.execution.tracker import Tracker
from pipeline.execution.updates import Assignment, Failure, Heartbeat, WorkerId
from pipeline.output.ledger import LedgerEntry
from pipeline.shards.naming import Shard
from pipeline.storage import Entry

DONE = object.__new__(LedgerEntry)
BROKEN = Failure("worker_error", "RuntimeError: uncorrectable ECC error")


class Pool:
    """A worker's name is its node's, then `/` and anything: `a`, or `a/0` and `a/1`."""

    def __init__(self, shards=20, retries=3, size=None, failed_before=(), stored=None):
        self.now, self.lost, self.ids = 0.0, set(), {}
        self.outcomes, self.lines, self.probes = {}, [], []
        self._numbers = itertools.count()
        self.tracker = Tracker(
            [Shard(f"{n}.tar", f"{n}.tar", Entry("", 0, "")) for n in range(shards)],
            failed_before,
            retries,
            ProbeCheck("recipe", stored),
            size or PoolSize(),
            lambda: {each.node for each in self.ids.values()} - self.lost,
            lambda: self.now,
        )

    def appear(self, name, node=None):
        """A new process of this actor. Returns whether it may load."""
        node = node or name.partition("/")[0]
        self.ids[name] = WorkerId(name, node, name, str(next(self._numbers)))
        return self.tracker.starting(self.ids[name])

    def start(self, *names, probe=None):
        for name in names:
            if self.appear(name):
                self.tracker.started(self.ids[name], probe)
        return self

    def take(self, name, row=None):
        """The row and what the tracker gave it. An assignment has begun."""
        row = next(self._numbers) if row is None else row
        answer = self.tracker.assign(row, self.ids[name])
        if isinstance(answer, Assignment):
            self.tracker.begin(row, self.ids[name])
        return row, answer

    def attempt(self, name, outcome=DONE):
        """The name of the shard that it got, or else the tracker's answer."""
        row, answer = self.take(name)
        if not isinstance(answer, Assignment):
            return answer
        self.tracker.finish(row, self.ids[name], outcome)
        return answer.shard.name

    def wait(self, seconds, silent=()):
        self.now += seconds
        for name, identity in self.ids.items():
            if name not in silent:
                self.tracker.report(identity, Heartbeat())
        return self.poll()

    def poll(self):
        update = self.tracker.poll()
        self.outcomes.update(update.outcomes)
        self.lines += [line for _, line in update.logs]
        self.probes += filter(None, [update.probe])
        return update

    @property
    def failed(self):
        self.poll()
        return {name: each.reason for name, each in self.outcomes.items() if each is not DONE}
