"""What to change when the device waits for the rest of its worker."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.output.summary import device_busy

BUSY_ENOUGH = 0.9
TELLING_SECONDS = 10.0
"""In a shorter run, the first and the last batch weigh too much for any advice."""
SATURATED = 0.5
"""A stage whose threads are busy for less of the time than this is not the limit."""

_CHANGES = {
    "decode": "decoding: give each worker more cores (--cpus-per-worker, --decode-threads), "
    "or store smaller images",
    "storage": "storage: run in the bucket's region, or use larger shards",
    "write": "writes: use larger shards, a faster TMPDIR, or a nearer output",
    "clip_beside": "OpenVINO: give each worker more cores, or score on the GPU with the "
    "original model",
}


def device_advice(totals: Mapping[str, float], settings: Mapping[str, Any]) -> str | None:
    """`totals` are a run's, and `settings` those in one of its receipts."""
    busy, active = device_busy(totals), totals.get("seconds:active", 0)
    if not busy or busy >= BUSY_ENOUGH or active < TELLING_SECONDS:
        return None
    decoders = int(settings.get("decode_threads", 1))
    # A worker has two shards in flight, so each of their stages has two threads.
    threads = {"decode": decoders, "storage": 2, "write": 2, "clip_beside": 1}
    loads = {stage: totals.get(f"seconds:{stage}", 0) / n / active for stage, n in threads.items()}
    stage = max(loads, key=loads.__getitem__)
    cores, used = int(settings.get("threads", 1)), totals.get("cpu_seconds", 0) / active
    # A thread that waits for the GIL looks busy to its timer, but its core is idle. So the process
    # keeps one core or more busy, and far fewer than it has threads and cores for.
    has_idle_cores = 0.9 <= used < SATURATED * min(cores, decoders)
    on_gpu = settings.get("device") != "cpu"
    if on_gpu and has_idle_cores and (stage == "decode" or loads[stage] < SATURATED):
        return (
            f"The device waited for Python's GIL: a worker used only {used:.1f} of its {cores} "
            "cores. Put more workers on each GPU, as with --gpus-per-worker 0.5."
        )
    return f"The device waited for {_CHANGES[stage]}."
