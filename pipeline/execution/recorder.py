"""Keeps the ledger, the indexes and the run's record up to date while a run goes."""

from __future__ import annotations

import logging
import platform
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipeline.errors import LeaseError, RefusedError, StorageError
from pipeline.execution.plan import Plan, uncommitted
from pipeline.execution.updates import Failure, Update
from pipeline.job.execution import Execution
from pipeline.output.advice import device_advice
from pipeline.output.layout import Output
from pipeline.output.lease import Claim, Lease
from pipeline.output.ledger import Ledger, LedgerEntry, Pending
from pipeline.output.probe import PROBE, StoredProbe
from pipeline.output.records import to_json
from pipeline.output.runs import RUN_LIBRARIES, RunRecord, library_versions, without_secrets
from pipeline.output.state import OutputState, read_state
from pipeline.output.summary import Summary, summarize, totals_of
from pipeline.output.writer import OutputWriter
from pipeline.resources import usable_cores

log = logging.getLogger(__name__)

SAVE_SECONDS = 10.0
LONGEST_SAVE_SECONDS = 300.0
"""Saves are a tenth of the run's age apart, within these bounds: a versioned bucket keeps each."""
SAVE_SHARE = 0.05
"""Of the driver's time, at most. A ledger of 100,000 shards takes seconds to save."""
SAVE_PATIENCE_SECONDS = 2.0
"""A save that fails is made up for by the next, so it does not wait out an outage."""
ADVICE_SECONDS = 120.0
"""Of work for each worker. Then a device that waits is pointed out, and not only at the end."""


class RunRecorder:
    def __init__(
        self, plan: Plan, state: OutputState, options: Execution, lease: Lease, started_at: float
    ) -> None:
        """`state` is the output's once the plan has been applied."""
        self._plan, self._applied, self._lease = plan, state, lease
        self.state = state
        """After `finish`, the output as the run has left it."""
        self._done, self._pending = dict(state.ledger.done), dict(state.ledger.pending)
        self._totals: Mapping[str, float] = {}
        self._settings: Mapping[str, Any] = {}
        self._devices: set[str | None] = set()
        self._most_workers = 0
        self._start_up: dict[str, float] = {}
        self._last, self._advised = Update(), False
        self._probe: StoredProbe | None = None
        self._unsaved = self._is_sealed = False
        self._save_at = time.monotonic() + SAVE_SECONDS
        self._record = _new_record(lease.run, options, started_at)
        self._writer(state.output).put_run_record(self._record)

    def add(self, update: Update) -> None:
        self._totals = update.totals or self._totals
        if update.workers and not self._most_workers:
            self._start_up = {"seconds:start_up": time.time() - self._record.started_at}
        self._most_workers = max(self._most_workers, update.workers)
        self._last = update
        for level, line in update.logs:
            log.log(level, "%s", line)
        if update.probe:
            self._probe, self._unsaved, self._save_at = update.probe, True, 0.0
        for name, outcome in update.outcomes:
            self._add_outcome(name, outcome)
        if self._unsaved and time.monotonic() >= self._save_at:
            self._save()

    def finish(self, stop: BaseException | None, from_memory: bool = False) -> Summary:
        """Lists the output again, as receipts decide what is done. `from_memory` skips that."""
        state = self._state()
        self._name_bad_workers(stop)
        try:
            if from_memory:
                self._save()
            elif self._plan.todo:
                self._save_probe(self._writer(state.output))
                state = read_state(state.output, state.manifest, state.ledger)
                unfinished = uncommitted(state, self._plan.why)
                state = self._writer(state.output).withdraw(state, unfinished)
        except StorageError as error:
            stop = stop or error
        self.state, summary = state, self._summarize(state, stop)
        # If storage has just failed, the summary says so, and another long wait would not help.
        with suppress(StorageError):
            self._impatient_writer().put_run_record(self._final_record(summary, stop))
        return summary

    def seal(self) -> None:
        """Nothing more is written, even by a `finish` that is still under way."""
        self._is_sealed = True

    def _name_bad_workers(self, stop: BaseException | None) -> None:
        """Again, since the first mention may lie days back in the log."""
        for what, workers in (("retired", self._last.retired), ("slow", self._last.slow)):
            if workers and not stop:
                log.warning("Workers that were %s: %s.", what, "; ".join(workers))

    def _advise(self) -> None:
        if self._totals.get("seconds:active", 0) < ADVICE_SECONDS * self._most_workers:
            return
        if not self._advised and (advice := device_advice(self._totals, self._settings)):
            self._advised = True
            log.warning("%s", advice)

    def _save_probe(self, writer: OutputWriter) -> None:
        if self._probe:
            writer.output.storage.put(writer.output.path(PROBE), to_json(self._probe), writer.guard)
            self._probe = None

    def _add_outcome(self, name: str, outcome: LedgerEntry | Failure) -> None:
        self._unsaved = True
        if isinstance(outcome, Failure):
            log.warning("%s failed: %s (%s)", name, outcome.detail.rstrip("."), outcome.reason)
            source = self._pending[name].source
            self._pending[name] = Pending(source, "failed", outcome.reason, outcome.detail)
        else:
            self._done[name] = outcome
            self._devices.add(outcome.settings.get("device"))
            del self._pending[name]
            self._settings = outcome.settings
            self._advise()

    def _state(self) -> OutputState:
        ledger = Ledger(self._done, self._pending, self._applied.ledger.input_gone)
        return replace(self._applied, ledger=ledger)

    def _save(self) -> None:
        start = time.monotonic()
        try:
            self._save_probe(self._impatient_writer())
            self._impatient_writer().publish(self._state())
            self._unsaved = False
        except RefusedError:
            raise
        except StorageError as error:
            log.debug("the ledger will be saved later: %s", error)
        now, age = time.monotonic(), time.time() - self._record.started_at
        pause = min(age / 10, LONGEST_SAVE_SECONDS)
        self._save_at = now + max(SAVE_SECONDS, pause, (now - start) / SAVE_SHARE)

    def _summarize(self, state: OutputState, stop: BaseException | None) -> Summary:
        summary, plan = summarize(state), self._plan
        processed = len((plan.why.keys() & state.ledger.done.keys()) - state.ledger.pending.keys())
        complete = processed == len(plan.todo) and not plan.absent and not stop
        wall = time.time() - self._record.started_at
        return replace(
            summary,
            shards={**summary.shards, "processed": processed},
            this_run={**self._totals, **self._start_up, "seconds:wall": wall},
            advice=device_advice(self._totals, self._settings),
            stopped=str(stop) if stop else None,
            exit_status=0 if complete else 1,
        )

    def _final_record(self, summary: Summary, stop: BaseException | None) -> RunRecord:
        outcome = "stopped" if stop else "failed" if summary.exit_status else "done"
        workers = {
            "workers": self._most_workers,
            "devices": sorted(filter(None, self._devices)),
            "retired_workers": self._last.retired,
            "slow_workers": self._last.slow,
        }
        return replace(
            self._record,
            outcome="interrupted" if isinstance(stop, KeyboardInterrupt) else outcome,
            cause=summary.stopped or "",
            finished_at=time.time(),
            hardware={**self._record.hardware, **workers},
            totals=totals_of(summary),
            seconds=summary.run_seconds,
        )

    def _impatient_writer(self) -> OutputWriter:
        return self._writer(self._applied.output.with_patience(SAVE_PATIENCE_SECONDS))

    def _writer(self, output: Output) -> OutputWriter:
        claim = Claim(output, self._lease.number)

        def guard() -> None:
            if self._is_sealed:
                raise LeaseError("the lease has been released")
            claim.check()

        return OutputWriter(output, guard)


def _new_record(run: str, options: Execution, started_at: float) -> RunRecord:
    driver = {
        "host": socket.gethostname(),
        "platform": platform.platform(),
        "cores": usable_cores(),
    }
    values = without_secrets(options.model_dump(mode="json"))
    return RunRecord(run, started_at, values, library_versions(*RUN_LIBRARIES), {"driver": driver})
