"""`--min-side` and `--max-aspect`: filters on the sizes in the images' headers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.filters.candidate import Candidate


@dataclass(frozen=True)
class SizeFilter:
    min_side: int | None
    max_aspect: float | None
    drops_bad_images: bool = False
    paths = frozenset({"width", "height"})

    @property
    def recipe(self) -> Mapping[str, Any]:
        return {"min_side": self.min_side, "max_aspect": self.max_aspect}

    def __call__(self, sample: Candidate) -> str | None:
        for width, height in zip(sample.values("width"), sample.values("height"), strict=True):
            if width is None and not self.drops_bad_images:
                return None  # Decoding meets the same error, and skips the sample for it.
            if width is not None and (reason := self.reason_for((width, height))):
                return reason
        return None

    def reason_for(self, size: tuple[int, int]) -> str | None:
        if self.min_side and min(size) < self.min_side:
            return "min_side"
        if self.max_aspect and max(size) > self.max_aspect * min(size):
            return "max_aspect"
        return None
