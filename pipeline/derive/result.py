"""What the functions that derive an output return."""

from __future__ import annotations

from typing import Any

from pipeline.output.summary import Summary


class DeriveResult:
    """Its attributes are the command's JSON keys, and `exit_status`."""

    output: str
    shards: dict[str, int]
    samples: dict[str, int]
    tokens: int
    failed: list[dict[str, str]]
    skipped_by_reason: dict[str, int]
    filtered_by_reason: dict[str, int]
    counts: dict[str, int]
    settings: dict[str, dict[str, int]]
    input_gone: list[str]
    run: dict[str, Any]

    def __init__(self, summary: Summary, **own: Any) -> None:
        self.summary, self.exit_status = summary, summary.exit_status
        self._values = {**summary.as_json(), **own}
        vars(self).update(self._values)

    def as_json(self) -> dict[str, Any]:
        return dict(self._values)

    def __repr__(self) -> str:
        values = ", ".join(f"{key}={value!r}" for key, value in self._values.items())
        return f"{type(self).__name__}({values})"


def padding_share(summary: Summary) -> float:
    padding = summary.counts["padding"]
    return padding / (padding + summary.counts["tokens"] or 1)
