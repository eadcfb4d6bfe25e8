"""`--min-side` and `--max-aspect`: filters on the sizes in the images' headers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.errors import SampleError
from pipeline.images.decode import ImageLimits, read_header
from pipeline.shards.sample import Sample


@dataclass(frozen=True)
class SizeFilter:
    min_side: int | None
    max_aspect: float | None
    image_files: Callable[[Sample], Iterable[tuple[bytes, int]]]
    """Gives the bytes and the page of each image."""
    limits: ImageLimits
    drops_bad_images: bool = False

    @property
    def recipe(self) -> Mapping[str, Any]:
        return {"min_side": self.min_side, "max_aspect": self.max_aspect}

    def __call__(self, shard: str, sample: Sample) -> str | None:
        for data, page in self.image_files(sample):
            try:
                size = read_header(data, self.limits, page).size
            except SampleError:
                if self.drops_bad_images:
                    continue
                return None  # Decoding meets the same error, and skips the sample for it.
            if reason := self.reason_for(size):
                return reason
        return None

    def reason_for(self, size: tuple[int, int]) -> str | None:
        if self.min_side and min(size) < self.min_side:
            return "min_side"
        if self.max_aspect and max(size) > self.max_aspect * min(size):
            return "max_aspect"
        return None
