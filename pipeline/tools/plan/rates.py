"""How fast one worker is taken to be, and why."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass

from pipeline.output.ledger import LedgerEntry
from pipeline.wording import counted

H100_PEAK_FLOPS = 989e12
"""Of the SXM model, for dense 16-bit matrix multiplication."""
ASSUMED_SHARE = 0.4
SHARDS_IN_FLIGHT = 2


@dataclass(frozen=True)
class Rate:
    tokens_per_second: float
    is_measured: bool
    source: str


def measured_rate(entries: Collection[LedgerEntry]) -> Rate | None:
    """From the shards that were written with the same device and precision as the latest."""
    timed = [t for t in entries if t.counts.get("tokens") and t.seconds.get("device")]
    if not timed:
        return None
    setups = {profile: _setup(profile) for profile in {entry.profile for entry in timed}}
    setup = setups[max(timed, key=lambda entry: entry.finished_at).profile]
    alike = [entry for entry in timed if setups[entry.profile] == setup]
    seconds = sum(map(_worker_seconds, alike))
    source = f"measured on {counted(len(alike), 'shard')} of this output, on {setup}"
    return Rate(sum(entry.counts["tokens"] for entry in alike) / seconds, True, source)


def paper_rate(flops_per_token: float) -> Rate:
    source = (
        f"assumed, not measured: {ASSUMED_SHARE:.0%} of the {H100_PEAK_FLOPS / 1e12:.0f} TFLOP/s "
        "that an H100 has on paper, in fp16"
    )
    return Rate(ASSUMED_SHARE * H100_PEAK_FLOPS / flops_per_token, False, source)


def _setup(profile: str) -> str:
    settings = json.loads(profile)["settings"]
    return f"{settings.get('device', 'an unknown device')} in {settings.get('precision', 'auto')}"


def _worker_seconds(entry: LedgerEntry) -> float:
    """The device's time, unless it waited for decoding or storage."""
    busy = entry.seconds["device"] + entry.seconds.get("clip", 0)
    return max(busy, entry.seconds.get("wall", 0) / SHARDS_IN_FLIGHT)
