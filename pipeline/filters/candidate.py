"""A sample as the filters see it: its fields by path, and its images' rows of the sample table."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.output.samples import StoredSample
from pipeline.shards.fields import look_up

IMAGE_COLUMNS = ("field", "sha256", "phash", "width", "height", "tokens", "clip_score")
_FATE = {"status": "written", "reason": None}
"""Of every sample that a filter is asked about."""
TABLE_NAMES = frozenset({"shard", "key", *_FATE, *IMAGE_COLUMNS})
"""The names that a sample table can answer without the shard's tar."""


@dataclass
class Candidate:
    shard: str
    key: str
    fields: dict[str, bytes]
    column: Callable[[str], Sequence[Any]]
    """One of IMAGE_COLUMNS, with a value for each image. `run` computes it only when asked."""
    matched: dict[str, list[int]] = field(default_factory=dict)
    """By option, the numbers of the list entries that name this sample. Filters add to it."""

    @classmethod
    def stored(cls, shard: str, sample: StoredSample, with_dropped: bool = False) -> Candidate:
        """A sample of an output. `with_dropped` counts the images that were dropped from it."""
        rows = [row for row in sample.rows if row.field and (with_dropped or not row.is_dropped)]
        return cls(shard, sample.key, sample.fields, lambda name: [getattr(r, name) for r in rows])

    def values(self, path: str) -> Sequence[Any]:
        """One for each image, or else one for the sample. What is missing is None."""
        if path in IMAGE_COLUMNS:
            return self.column(path)
        if path in ("shard", "key"):
            return [getattr(self, path)]
        if path in _FATE:
            return [_FATE[path]]
        return [look_up(self.fields, path)]

    def texts(self, path: str) -> list[str]:
        """The values that are there, as a list or a table would spell them."""
        return [text for value in self.values(path) if (text := as_text(value))]

    def names(self, path: str) -> list[str]:
        """What an entry under `--by path` may call this sample, the most exact first."""
        return [f"{self.shard}:{self.key}", self.key] if path == "key" else self.texts(path)


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # pandas turns a column of ids into floats when one is missing.
    if isinstance(value, dict | list | bool):
        return json.dumps(value, sort_keys=True)
    return "" if value is None else str(value).strip()
