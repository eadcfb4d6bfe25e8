"""The driver's books: the ledger and the indexes as the run goes, and the run's record."""

from __future__ import annotations

import json
import logging
import platform
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from pipeline.errors import LeaseError, RefusedError, StorageError
from pipeline.execution.inline import usable_cores
from pipeline.execution.planning import Plan
from pipeline.execution.readying import unreceipted
from pipeline.execution.summary import Summary, summarize
from pipeline.execution.task import Task
from pipeline.execution.tracker import Fault, News
from pipeline.output.lease import Claim, Lease
from pipeline.output.ledger import Pending
from pipeline.output.runs import RunRecord, library_versions, without_secrets
from pipeline.output.survey import Survey, take_survey
from pipeline.output.upkeep import publish, withdraw

log = logging.getLogger(__name__)

SAVE_SECONDS = 10.0
SAVE_SHARE = 0.05
"""Of the driver's time, at most. A ledger of 100,000 shards takes seconds to save."""
MOST_LOG_LINES = 10_000
_LIBRARIES = ("shardtok", "python", "ray", "torch", "pillow", "numpy", "s3fs")


class Books:
    def __init__(self, task: Task, plan: Plan, lease: Lease, started_at: float) -> None:
        self._plan, self._survey, self._lease = plan, plan.survey, lease
        self._totals: Mapping[str, float] = {}
        self._profiles: set[str] = set()
        self._most_workers = 0
        self._start_up: dict[str, float] = {}
        self._logged: set[str] = set()
        self._unsaved = self._is_shut = False
        self._save_at = time.monotonic() + SAVE_SECONDS
        driver = {
            "host": socket.gethostname(),
            "platform": platform.platform(),
            "cores": usable_cores(),
        }
        versions, options = library_versions(*_LIBRARIES), without_secrets(task.options)
        self._record = RunRecord(lease.run, started_at, options, versions, {"driver": driver})
        self._record.put(task.output, lease.check)

    def enter(self, news: News) -> None:
        ledger = self._survey.ledger
        self._totals = news.totals or self._totals
        if news.workers and not self._most_workers:
            self._start_up = {"seconds:start_up": time.time() - self._record.started_at}
        self._most_workers = max(self._most_workers, news.workers)
        for level, line in news.logs:
            # Every worker says the same when it starts.
            if line not in self._logged and len(self._logged) < MOST_LOG_LINES:
                self._logged.add(line)
                log.log(level, "%s", line)
        for name, outcome in news.outcomes:
            self._unsaved = True
            if isinstance(outcome, Fault):
                log.warning("%s failed: %s (%s)", name, outcome.detail.rstrip("."), outcome.reason)
                source = ledger.pending[name].source
                ledger.pending[name] = Pending(source, "failed", outcome.reason, outcome.detail)
            else:
                ledger.done[name] = outcome
                self._profiles.add(outcome.profile)
                del ledger.pending[name]
        if self._unsaved and time.monotonic() >= self._save_at:
            self._save()

    def close(self, stop: BaseException | None, from_memory: bool = False) -> Summary:
        """The receipts have the last word, unless there is no time to list them."""
        output = self._survey.output
        try:
            if from_memory:
                self._save()
            elif self._plan.todo:
                self._survey = take_survey(output, self._survey.dataset, self._survey.ledger)
                withdraw(self._survey, unreceipted(self._survey, self._plan), self._guard)
        except StorageError as error:
            stop = stop or error
        summary = self._summarize(stop)
        outcome = "stopped" if stop else "failed" if summary.exit_status else "done"
        devices = {json.loads(profile)["settings"].get("device") for profile in self._profiles}
        workers = {"workers": self._most_workers, "devices": sorted(devices - {None})}
        record = replace(
            self._record,
            outcome="interrupted" if isinstance(stop, KeyboardInterrupt) else outcome,
            cause=summary.stopped or "",
            finished_at=time.time(),
            hardware={**self._record.hardware, **workers},
            totals={"shards": summary.shards, "samples": summary.samples, "tokens": summary.tokens},
            seconds=summary.run_seconds,
        )
        # If storage has just failed, the summary says so, and one more long wait helps nobody.
        with suppress(StorageError):
            record.put(self._impatient().output, self._impatient_guard)
        return summary

    def shut(self) -> None:
        """Nothing more is written, even by a `close` that is still under way."""
        self._is_shut = True

    def _summarize(self, stop: BaseException | None) -> Summary:
        summary, done = summarize(self._survey), self._survey.ledger.done
        processed = sum(shard.name in done for shard in self._plan.todo)
        complete = processed == len(self._plan.todo) and not self._plan.absent and not stop
        return replace(
            summary,
            shards={**summary.shards, "processed": processed},
            this_run={
                **self._totals,
                **self._start_up,
                "seconds:wall": time.time() - self._record.started_at,
            },
            stopped=str(stop) if stop else None,
            exit_status=0 if complete else 1,
        )

    def _save(self) -> None:
        start = time.monotonic()
        try:
            publish(self._impatient(), self._impatient_guard)
            self._unsaved = False
        except RefusedError:
            raise
        except StorageError as error:
            log.debug("the ledger will be saved later: %s", error)
        now = time.monotonic()
        self._save_at = now + max(SAVE_SECONDS, (now - start) / SAVE_SHARE)

    def _impatient(self) -> Survey:
        output = self._survey.output
        return replace(
            self._survey, output=replace(output, storage=replace(output.storage, patience=2))
        )

    def _impatient_guard(self) -> None:
        self._refuse_if_shut()
        Claim(self._impatient().output, self._lease.number).check()

    def _guard(self) -> None:
        self._refuse_if_shut()
        self._lease.check()

    def _refuse_if_shut(self) -> None:
        if self._is_shut:
            raise LeaseError("the lease has been released")
