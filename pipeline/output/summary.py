"""What an output holds, and what a run did to it."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import StorageError
from pipeline.output.state import OutputState

_RUN_COUNTS = "images", "reused", "retries", "restored", "trashed"


@dataclass(frozen=True)
class Summary:
    """`shards`, `samples`, `tokens`, `failed` and `exit_status` are as on the command line."""

    output: str
    kind: str
    shards: Mapping[str, int]
    counts: Counter[str]
    failed: Sequence[Mapping[str, str]]
    skip_examples: Mapping[str, Mapping[str, Any]]
    settings: Mapping[str, Mapping[str, int]]
    """For each setting, the shards that were written with each of its values."""
    field_sets: Sequence[str]
    input_gone: Sequence[str]
    seconds: Mapping[str, float]
    """By stage, summed over the finished shards."""
    this_run: Mapping[str, float] = field(default_factory=dict)
    """Counts, and seconds under `seconds:STAGE`. `active` is the workers' time with a shard."""
    stopped: str | None = None
    """Why the run ended before it had tried every shard."""
    exit_status: int = 0
    advice: str | None = None
    """What to change, if this run's devices waited for the rest of their workers."""
    unmatched: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For `keep`, `omit` and `join`: the `count` of unmatched entries, and `examples`."""

    @property
    def samples(self) -> dict[str, int]:
        return {name: self.counts[name] for name in ("written", "skipped", "filtered", "removed")}

    @property
    def tokens(self) -> int:
        return self.counts["tokens"]

    @property
    def skipped_by_reason(self) -> dict[str, int]:
        return self.reasons("skipped")

    @property
    def filtered_by_reason(self) -> dict[str, int]:
        return self.reasons("filtered")

    @property
    def run(self) -> dict[str, Any]:
        """This run's own figures, as in the JSON."""
        return self.as_json().get("run", {})

    @property
    def run_seconds(self) -> dict[str, float]:
        return _under("seconds:", self.this_run)

    @property
    def device_busy(self) -> float | None:
        return device_busy(self.this_run)

    def reasons(self, fate: str) -> dict[str, int]:
        """The `skipped` or the `filtered` samples by reason, the commonest first."""
        return _under(fate + ":", dict(self.counts.most_common()))

    def as_json(self) -> dict[str, Any]:
        values = {
            "output": self.output,
            **totals_of(self),
            "failed": self.failed,
            "skipped_by_reason": self.reasons("skipped"),
            "filtered_by_reason": self.reasons("filtered"),
            "counts": {name: count for name, count in self.counts.items() if ":" not in name},
            "settings": self.settings,
            "input_gone": self.input_gone,
        }
        if self.unmatched:
            values["unmatched"] = self.unmatched
        if self.this_run:
            values["run"] = {
                **{name: int(self.this_run.get(name, 0)) for name in _RUN_COUNTS},
                "seconds": {stage: round(s, 3) for stage, s in self.run_seconds.items()},
                "device_busy": self.device_busy,
                "advice": self.advice,
                "stopped": self.stopped,
            }
        return values


def totals_of(summary: Summary) -> dict[str, Any]:
    return {"shards": summary.shards, "samples": summary.samples, "tokens": summary.tokens}


def device_busy(totals: Mapping[str, float]) -> float | None:
    busy = totals.get("seconds:device", 0) + totals.get("seconds:clip", 0)
    active = totals.get("seconds:active")
    return min(1.0, busy / active) if busy and active else None


def summarize(state: OutputState) -> Summary:
    ledger = state.ledger
    counts = ledger.counts()
    seconds: defaultdict[str, float] = defaultdict(float)
    for entry in ledger.done.values():
        for stage, amount in entry.seconds.items():
            seconds[stage] += amount
    settings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    field_sets = set()
    for text, shards in Counter(entry.profile for entry in ledger.done.values()).items():
        profile = json.loads(text)
        field_sets.update(profile["fields"])
        for name, value in profile["settings"].items():
            settings[name][value if isinstance(value, str) else json.dumps(value)] += shards
    failed = [
        {"shard": name, "reason": pending.reason, "detail": pending.detail}
        for name, pending in sorted(ledger.pending.items())
        if pending.why == "failed"
    ]
    done = len(ledger.done.keys() - ledger.pending.keys())
    return Summary(
        output=str(state.output),
        kind=state.manifest.kind,
        shards={
            "total": done + len(ledger.pending),
            "done": done,
            "failed": len(failed),
            "pending": len(ledger.pending) - len(failed),
            "processed": 0,
        },
        counts=counts,
        failed=failed,
        skip_examples=_skip_examples(state, list(_under("skipped:", counts))),
        settings={name: dict(values) for name, values in settings.items()},
        field_sets=sorted(field_sets),
        input_gone=sorted(ledger.input_gone & ledger.done.keys()),
        seconds=dict(seconds),
        exit_status=1 if failed else 0,
    )


def _under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}


def _skip_examples(state: OutputState, reasons: Sequence[str]) -> dict[str, dict[str, Any]]:
    examples: dict[str, dict[str, Any]] = {}
    done = state.ledger.done
    with suppress(StorageError):
        for reason in reasons:
            shard = next(s for s, entry in done.items() if f"skipped:{reason}" in entry.counts)
            receipt = state.receipt(shard)
            rows = receipt.skipped if receipt else ()
            if row := next((row for row in rows if row["reason"] == reason), None):
                examples[reason] = {"shard": shard, **row}
    return examples
