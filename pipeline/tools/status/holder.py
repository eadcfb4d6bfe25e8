"""Whether the holder of the lease is alive. As for a run, only a beat that we see proves it."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.output.layout import Output
from pipeline.output.lease import BEAT_SECONDS, Holder, current_holder

WATCH_SECONDS = 3 * BEAT_SECONDS
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Watched:
    holder: Holder
    state: Literal["alive", "silent", "dead"]
    """`dead` can be known only on the holder's own machine. Elsewhere it is `silent`."""

    def as_json(self) -> dict[str, Any]:
        holder = self.holder
        who = {"state": self.state, "run": holder.run, "host": holder.host, "pid": holder.pid}
        # A dead run's last rate would read as a promise.
        return {**who, "progress": dict(holder.progress) if self.state == "alive" else None}


def watch_holder(output: Output, seconds: float = WATCH_SECONDS) -> Watched | None:
    """None if nobody holds the lease. A live holder takes up to one beat to show itself."""
    first = holder = current_holder(output)
    deadline = time.monotonic() + seconds
    while holder is not None:
        if holder.is_known_dead:
            return Watched(holder, "dead")
        if holder != first:
            return Watched(holder, "alive")
        if time.monotonic() > deadline:
            return Watched(holder, "silent")
        time.sleep(POLL_SECONDS)
        holder = current_holder(output)
    return None
