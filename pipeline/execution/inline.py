"""The executor that runs one worker in this process. It has no watchdog, and survives no crash."""

from __future__ import annotations

import itertools
import socket
import threading
import time
from collections.abc import Generator

from pipeline.errors import ShardtokError
from pipeline.execution.plan import Plan
from pipeline.execution.probes import ProbeCheck
from pipeline.execution.roster import PoolSize
from pipeline.execution.runner import Runner, start_error
from pipeline.execution.task import RunContext
from pipeline.execution.tracker import SHARDS_AT_ONCE, Tracker
from pipeline.execution.updates import Update, WorkerId
from pipeline.resources import Resources, usable_cores

POLL_SECONDS = 0.2
STOP_SECONDS = 3.0


def run_inline(context: RunContext, plan: Plan) -> Generator[Update]:
    task, options = context.task, context.task.options
    on_cpu = not task.wants_gpu or options.gpus_per_worker == 0
    cores = max(1, int(options.cpus_per_worker or usable_cores()))
    host, probes = socket.gethostname(), ProbeCheck.for_plan(plan)
    identity = WorkerId(name=host, node=host)
    # The worker cannot die alone, so its silence is only that of a driver busy with the ledger.
    tracker = Tracker(
        plan.todo, plan.failed_before, options.retries, probes, PoolSize(), tuple, lambda: 0.0
    )
    tracker.starting(identity)
    with task.open_worker(Resources("cpu" if on_cpu else "auto", cores)) as worker:
        runner = Runner(worker, context, tracker, identity)
        try:
            runner.start()
        except Exception as error:
            raise start_error(error) from None
        yield from _run_on_threads(runner, tracker)


def _run_on_threads(runner: Runner, tracker: Tracker) -> Generator[Update]:
    rows = itertools.count()

    def work() -> None:
        while tracker.has_waiting_shards():
            runner.run(next(rows))

    threads = [threading.Thread(target=work, daemon=True) for _ in range(SHARDS_AT_ONCE)]
    try:
        for thread in threads:
            thread.start()
        while busy := [thread for thread in threads if thread.is_alive()]:
            busy[0].join(POLL_SECONDS)
            runner.report()
            yield tracker.poll()
        yield tracker.poll()
    finally:
        tracker.stop(ShardtokError("the run has ended"))
        runner.report()
        deadline = time.monotonic() + STOP_SECONDS
        for thread in threads:
            if thread.is_alive():
                thread.join(max(0.0, deadline - time.monotonic()))
