"""A sample after preprocessing: ready for the encoder, or left out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.errors import SampleError
from pipeline.output.table import SampleRow

Matched = Mapping[str, Sequence[int]]
"""By option, the numbers of the list entries that name a sample."""


@dataclass(frozen=True)
class SizedImage:
    """An image under one view."""

    grid_name: str
    pixels: np.ndarray
    geometry: Mapping[str, Any]
    tokens: int


@dataclass(frozen=True)
class Prepared:
    key: str
    fields: Mapping[str, bytes]
    """In the output's order. Those of `images` are empty so far."""
    images: Sequence[SizedImage]
    """What the encoder has to do. A grid that is reused is among `fields`."""
    clip_pixels: Mapping[str, np.ndarray]
    """By the prefix of the image's fields. Empty if the scores are reused."""
    caption: str | None
    several_pages: int
    dropped: Mapping[str, SampleError] = field(default_factory=dict)
    """Why `--bad-image drop` left images out, by `ImageField.name`."""
    rows: Sequence[SampleRow] = ()
    reused: Sequence[tuple[int, int]] = ()
    """The rows and columns of each grid that is reused."""
    matched: Matched = field(default_factory=dict)
    position: int = 0
    """In its shard. The worker sets it."""

    @property
    def tokens(self) -> int:
        return sum(image.tokens for image in self.images)

    @property
    def size(self) -> int:
        arrays = [*(image.pixels for image in self.images), *self.clip_pixels.values()]
        return sum(map(len, self.fields.values())) + sum(array.nbytes for array in arrays)


@dataclass(frozen=True)
class LeftOut:
    """Skipped, filtered or removed, as its rows say."""

    rows: Sequence[SampleRow]
    error: SampleError | None = None
    matched: Matched = field(default_factory=dict)
    size = 0

    @classmethod
    def skipped(cls, key: str, error: SampleError) -> LeftOut:
        return cls([SampleRow(key, None, "skipped", error.reason, detail=error.detail)], error)
