"""Ends a worker's process when an attempt hangs, since a hung thread cannot be ended."""

from __future__ import annotations

import faulthandler
import sys
import threading
import time
from typing import TYPE_CHECKING

from pipeline.errors import ShardtokError
from pipeline.execution.updates import Failure

if TYPE_CHECKING:
    from pipeline.execution.runner import Runner

TICK_SECONDS = 0.25
FROZEN_GRACE_SECONDS = 10.0


class AbandonedError(ShardtokError):
    """The run is stopping, or the shard has gone to another worker."""


class Liveness:
    """When an attempt last made progress, and whether it is still wanted."""

    def __init__(self) -> None:
        self.began_at = self.moved_at = time.monotonic()
        self.abandoned = False

    def beat(self, excused_seconds: float = 0.0) -> None:
        """Records progress, or a coming wait that is no stall. Raises once it is abandoned."""
        if self.abandoned:
            raise AbandonedError
        self.moved_at = max(self.moved_at, time.monotonic() + excused_seconds)


def watch(runner: Runner, stall_timeout: float) -> None:
    threading.Thread(target=_watch, args=(runner, stall_timeout), daemon=True).start()


def _watch(runner: Runner, timeout: float) -> None:
    while True:
        # This timer needs no GIL, so it also ends a hang in code that holds it.
        faulthandler.dump_traceback_later(timeout + FROZEN_GRACE_SECONDS, exit=True, file=2)
        time.sleep(TICK_SECONDS)
        for attempt in runner.attempts:
            if time.monotonic() - attempt.liveness.moved_at > timeout:
                faulthandler.dump_traceback(sys.__stderr__ or 2)
                detail = (
                    f"{attempt.shard.name} made no progress for {timeout:g} s, near byte "
                    f"{attempt.stats.bytes_read:,}; see --stall-timeout"
                )
                runner.die(Failure("stalled", detail))
