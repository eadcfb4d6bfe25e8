"""An input sample's rows of the sample table. Each value is worked out when it is first needed."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from pipeline.errors import SampleError
from pipeline.images.arrays import Size
from pipeline.images.decode import ImageLimits, read_header
from pipeline.output.table import SampleRow
from pipeline.shards.sample import Sample
from pipeline.tokenize.members import ImageField

DECODED_COLUMNS = frozenset({"phash", "clip_score"})
"""No filter of `run` can read these, because filters come before decoding."""


class ImageFacts:
    def __init__(
        self,
        sample: Sample,
        images: Sequence[ImageField],
        limits: ImageLimits,
        sized: Callable[[Size], Sequence[Size]],
    ) -> None:
        """`sized` gives an image's columns and rows of tokens under each view."""
        self.sample, self.images = sample, images
        self._limits, self._sized = limits, sized
        self._hashes: dict[str, str] = {}
        self._sizes: dict[ImageField, Size | None] = {}

    def sha256(self, image: ImageField) -> str | None:
        """None for an image whose bytes the shard did not give."""
        data = self.sample.fields.get(image.source)
        if data is not None and image.source not in self._hashes:
            self._hashes[image.source] = hashlib.sha256(data).hexdigest()
        return self._hashes.get(image.source)

    def hash_images(self) -> None:
        """For the rows of a sample that no filter has left out."""
        for image in self.images:
            self.sha256(image)

    def size(self, image: ImageField) -> Size | None:
        """None if its header cannot be read."""
        if image not in self._sizes:
            try:
                data = self.sample.fields[image.source]
                self._sizes[image] = read_header(data, self._limits, image.page or 0).size
            except (SampleError, KeyError):
                self._sizes[image] = None
        return self._sizes[image]

    def column(self, name: str) -> list[Any]:
        """As `Candidate.column`."""
        if name == "field":
            return [image.name for image in self.images]
        if name == "sha256":
            return [self.sha256(image) for image in self.images]
        if name in DECODED_COLUMNS:
            return [None] * len(self.images)
        sizes = map(self.size, self.images)
        if name == "tokens":
            return [size and self.tokens(size) for size in sizes]
        return [size and size[name == "height"] for size in sizes]

    def row(self, image: ImageField, **values: Any) -> SampleRow:
        """With what has been worked out so far, and `values`."""
        width, height = self._sizes.get(image) or (None, None)
        known: dict[str, Any] = {"width": width, "height": height}
        known["sha256"] = self._hashes.get(image.source)
        return SampleRow(self.sample.key, image.name, page=image.page, **(known | values))

    def rows(self, **fate: Any) -> list[SampleRow]:
        rows = [self.row(image, **fate) for image in self.images]
        return rows or [SampleRow(self.sample.key, **fate)]

    def tokens(self, size: Size) -> int | None:
        try:
            return sum(map(math.prod, self._sized(size)))
        except SampleError:
            return None
