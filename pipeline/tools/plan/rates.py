"""How fast one worker is taken to be, and why."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass

from pipeline.job.tools import DEFAULT_GPU, GPU_PEAK_TFLOPS, PlanOptions
from pipeline.output.ledger import LedgerEntry
from pipeline.wording import counted, rounded

ASSUMED_SHARE = 0.4
SHARDS_IN_FLIGHT = 2


@dataclass(frozen=True)
class Rate:
    tokens_per_second: float
    is_measured: bool
    """By a run on this output, so that it covers CLIP, decoding and storage too."""
    source: str

    def hours(self, tokens: float) -> float:
        return tokens / self.tokens_per_second / 3600


def choose_rate(
    options: PlanOptions, finished: Collection[LedgerEntry], flops_per_token: float, precision: str
) -> Rate:
    """What the user says wins over a trial, which may have run on other hardware."""
    if options.tokens_per_second:
        return Rate(options.tokens_per_second, False, "given by --tokens-per-second")
    if not (options.tflops or options.gpu) and (rate := _measured_rate(finished)):
        return rate
    if options.tflops:
        source = f"the model's operations at the {rounded(options.tflops)} TFLOP/s of --tflops"
        return Rate(options.tflops * 1e12 / flops_per_token, False, source)
    gpu = options.gpu or DEFAULT_GPU
    half, full = GPU_PEAK_TFLOPS[gpu]
    peak = full if precision == "fp32" else half
    source = (
        f"assumed, not measured: {ASSUMED_SHARE:.0%} of the {rounded(peak)} TFLOP/s "
        f"that one {gpu} has on paper, in {precision}"
    )
    return Rate(ASSUMED_SHARE * peak * 1e12 / flops_per_token, False, source)


def _measured_rate(entries: Collection[LedgerEntry]) -> Rate | None:
    """From the shards that reused nothing, and had the device and precision of the latest."""
    encoded = (entry for entry in entries if not entry.counts.get("reused"))
    timed = [t for t in encoded if t.counts.get("tokens") and t.seconds.get("device")]
    if not timed:
        return None
    setups = {profile: _setup(profile) for profile in {entry.profile for entry in timed}}
    setup = setups[max(timed, key=lambda entry: entry.finished_at).profile]
    alike = [entry for entry in timed if setups[entry.profile] == setup]
    seconds = sum(map(_worker_seconds, alike))
    source = f"measured on {counted(len(alike), 'shard')} of this output, on {setup}"
    return Rate(sum(entry.counts["tokens"] for entry in alike) / seconds, True, source)


def _setup(profile: str) -> str:
    settings = json.loads(profile)["settings"]
    return f"{settings.get('device', 'an unknown device')} in {settings.get('precision', 'auto')}"


def _worker_seconds(entry: LedgerEntry) -> float:
    """The device's time, unless it waited for decoding or storage."""
    busy = entry.seconds["device"] + entry.seconds.get("clip", 0)
    return max(busy, entry.seconds.get("wall", 0) / SHARDS_IN_FLIGHT)
