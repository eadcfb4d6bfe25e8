"""Ends a worker's process when an attempt hangs, since a hung thread cannot be ended."""

from __future__ import annotations

import faulthandler
import sys
import threading
import time

from pipeline.execution.runner import Runner
from pipeline.execution.tracker import Fault

TICK_SECONDS = 0.25
FROZEN_GRACE_SECONDS = 10.0


def watch(runner: Runner, stall_timeout: float) -> None:
    threading.Thread(target=_watch, args=(runner, stall_timeout), daemon=True).start()


def _watch(runner: Runner, timeout: float) -> None:
    while True:
        # This timer needs no GIL, so it also ends a hang in code that holds it.
        faulthandler.dump_traceback_later(timeout + FROZEN_GRACE_SECONDS, exit=True, file=2)
        time.sleep(TICK_SECONDS)
        for attempt in runner.attempts:
            if time.monotonic() - attempt.moved_at > timeout:
                faulthandler.dump_traceback(sys.__stderr__ or 2)
                detail = (
                    f"{attempt.shard.name} made no progress for {timeout:g} s, near byte "
                    f"{attempt.bytes_read:,}; see --stall-timeout"
                )
                runner.die(Fault("stalled", detail))
