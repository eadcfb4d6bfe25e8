"""The executor that runs one worker in this process. It has no watchdog, and survives no crash."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Generator

from pipeline.errors import ShardtokError
from pipeline.execution.plan import Plan
from pipeline.execution.runner import SHARDS_AT_ONCE, Runner
from pipeline.execution.task import RunContext
from pipeline.execution.tracker import Tracker, Update
from pipeline.resources import Resources, usable_cores

POLL_SECONDS = 0.2
STOP_SECONDS = 3.0


def run_inline(context: RunContext, plan: Plan) -> Generator[Update]:
    task, options = context.task, context.task.options
    on_cpu = not task.wants_gpu or options.gpus_per_worker == 0
    cores = max(1, int(options.cpus_per_worker or usable_cores()))
    tracker = Tracker(plan.todo, plan.failed_before, options.retries)
    with task.open_worker(Resources("cpu" if on_cpu else "auto", cores)) as worker:
        runner = Runner(worker, context, tracker, socket.gethostname())
        yield from _run_on_threads(runner, tracker, len(plan.todo))


def _run_on_threads(runner: Runner, tracker: Tracker, shards: int) -> Generator[Update]:
    indexes = iter(range(shards))

    def work() -> None:
        for index in indexes:
            runner.run(index)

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
