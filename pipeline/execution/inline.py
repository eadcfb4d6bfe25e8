"""The executor that runs one worker in this process. It has no watchdog, and survives no crash."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Collection, Generator, Sequence

from pipeline.errors import ShardtokError
from pipeline.execution.runner import SHARDS_AT_ONCE, Runner
from pipeline.execution.task import Orders, Seat
from pipeline.execution.tracker import News, Tracker
from pipeline.shards.naming import Shard

POLL_SECONDS = 0.2
STOP_SECONDS = 3.0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_inline(
    orders: Orders, shards: Sequence[Shard], failed_before: Collection[str]
) -> Generator[News]:
    options = orders.task.options
    device = "auto" if orders.task.wants_gpu and options.gpus_per_worker != 0 else "cpu"
    seat = Seat(device, max(1, int(options.cpus_per_worker or usable_cores())))
    tracker = Tracker(shards, failed_before, options.retries)
    runner = Runner(orders.task.make_worker(seat), orders, tracker, socket.gethostname())
    indexes = iter(range(len(shards)))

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
            yield tracker.news()
        yield tracker.news()
    finally:
        tracker.stop(ShardtokError("the run has ended"))
        runner.report()
        deadline = time.monotonic() + STOP_SECONDS
        for thread in threads:
            if thread.is_alive():
                thread.join(max(0.0, deadline - time.monotonic()))
