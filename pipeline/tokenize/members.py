"""Which fields of an input sample are tokenized, and which are copied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.errors import SampleError
from pipeline.images.decode import is_image_field
from pipeline.job.options import Job
from pipeline.output.codec import CLIP_FIELDS, GRID, grid_field_names, grid_name, image_prefix
from pipeline.shards.sample import Sample


@dataclass(frozen=True)
class ImageField:
    source: str
    prefix: str
    """Of the fields that it gives. It is empty, or ends in a dot: `left.`."""


@dataclass(frozen=True)
class Members:
    images: Sequence[ImageField]
    copied: Sequence[str]


class MemberRules:
    def __init__(self, job: Job, kind: str = GRID) -> None:
        self._job, self._views, self.kind = job, sorted(job.views, key=str), kind
        self._named = {name.lower() for name in job.images}
        self._dropped = {name.lower() for name in job.drop}

    def image_fields(self, sample: Sample) -> list[str]:
        return [name for name in sample.fields if self._is_tokenized(name.lower())]

    def members_of(self, sample: Sample) -> Members:
        """Raises SampleError for a sample that cannot be written."""
        if sample.problem:
            raise sample.problem
        if not (sources := self.image_fields(sample)):
            wanted = f" named {' or '.join(self._job.images)}" if self._named else ""
            has = ", ".join(sample.fields)
            raise SampleError("no_image", f"the sample has no image{wanted}, only the fields {has}")
        sharers = Counter(image_prefix(name).lower() for name in sources)
        images = [
            ImageField(name, image_prefix(name, is_unique=sharers[image_prefix(name).lower()] == 1))
            for name in sources
        ]
        copied = [
            name
            for name in sample.fields
            if name.lower() not in self._dropped and (self._job.keep_images or name not in sources)
        ]
        names = Counter(name.lower() for name in (*copied, *self._generated(images)))
        if twice := next((name for name, count in names.items() if count > 1), None):
            detail = f"the output would have the field {twice} twice; leave it out with --drop"
            raise SampleError("duplicate_key", detail, twice)
        return Members(images, copied)

    def _is_tokenized(self, name: str) -> bool:
        if self._named:
            return name in self._named
        return is_image_field(name) and name not in self._dropped

    def _generated(self, images: Sequence[ImageField]) -> Iterator[str]:
        clip_fields = CLIP_FIELDS[: 3 if self._job.clip_embeddings else 1] if self._job.clip else ()
        for image in images:
            yield from (image.prefix + name for name in clip_fields)
            for view in self._views:
                yield from grid_field_names(grid_name(image.prefix, view.name, self.kind))
