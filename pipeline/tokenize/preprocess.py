"""From an input sample to the pixels that the encoder sees: filter, decode, and apply the views."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from PIL import Image

from pipeline.errors import SampleError
from pipeline.filters import SampleFilter
from pipeline.filters.size import SizeFilter
from pipeline.images.decode import ImageLimits, OpenImage
from pipeline.images.views import View
from pipeline.job.options import Job
from pipeline.output.codec import GRID, grid_name
from pipeline.shards.fields import find_caption
from pipeline.shards.sample import Sample
from pipeline.tokenize.members import ImageField, MemberRules, Members

Admit = Callable[[int], AbstractContextManager[object]]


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
    """Those that go to the output as they are."""
    images: Sequence[SizedImage]
    clip_pixels: Mapping[str, np.ndarray]
    """By the prefix of the image's fields."""
    caption: str | None
    several_pages: int

    @property
    def tokens(self) -> int:
        return sum(image.tokens for image in self.images)

    @property
    def size(self) -> int:
        arrays = [*(image.pixels for image in self.images), *self.clip_pixels.values()]
        return sum(map(len, self.fields.values())) + sum(array.nbytes for array in arrays)


@dataclass(frozen=True)
class LeftOut:
    """Skipped for an error, or filtered for a filter's reason."""

    key: str
    cause: SampleError | str
    size: int = 0


def make_filters(job: Job) -> list[SampleFilter]:
    """The filters that the job asks for, in the order in which they are asked."""
    filters: list[SampleFilter] = []
    if job.min_side or job.max_aspect:
        filters.append(size_filter(job))
    return filters


def size_filter(job: Job) -> SizeFilter:
    return SizeFilter(
        job.min_side, job.max_aspect, MemberRules(job).image_fields, image_limits(job)
    )


def image_limits(job: Job) -> ImageLimits:
    # An image that --max-aspect removes is filtered, and must not count as unreadable.
    filtered_first = job.max_aspect is not None and job.max_aspect <= job.aspect_limit
    return ImageLimits(
        round(job.max_megapixels * 1e6),
        math.inf if filtered_first else job.aspect_limit,
        job.allow_truncated,
    )


class Preprocessor:
    """Picklable, so that a child process can do its work."""

    def __init__(
        self,
        job: Job,
        patch_size: int,
        clip_preprocess: Callable[[Image.Image], np.ndarray] | None = None,
        kind: str = GRID,
    ) -> None:
        # Sorted as in the recipe, so that the order of the flags changes no byte.
        self._views, self._patch_size = sorted(job.views, key=str), patch_size
        self._rules, self._filters = MemberRules(job, kind), make_filters(job)
        self._limits, self._clip_preprocess = image_limits(job), clip_preprocess

    def prepare(
        self, sample: Sample, shard: str = "", admit: Admit = nullcontext
    ) -> Prepared | LeftOut:
        """`admit(pixels)` surrounds the decoding of each image."""
        try:
            members = self._rules.members_of(sample)
            for sample_filter in self._filters:
                if reason := sample_filter(shard, sample):
                    return LeftOut(sample.key, reason)
            return self._decode(sample, members, admit)
        except SampleError as error:
            # A new one, because the traceback holds the sample and its pixels.
            return LeftOut(sample.key, SampleError(error.reason, error.detail, error.field))

    def _decode(self, sample: Sample, members: Members, admit: Admit) -> Prepared:
        files, images, clip_pixels = [], [], {}
        # Every header comes first, so that a bad one costs no decoding.
        for field in members.images:
            with _naming_field(field.source):
                files.append(OpenImage(sample.fields[field.source], self._limits))
        for field, file in zip(members.images, files, strict=True):
            with _naming_field(field.source), admit(math.prod(file.header.size)):
                decoded = file.decode()
                images += [self._apply(view, decoded, field) for view in self._views]
                if self._clip_preprocess:
                    clip_pixels[field.prefix] = self._clip_preprocess(decoded)
                del decoded
        return Prepared(
            sample.key,
            {name: sample.fields[name] for name in members.copied},
            images,
            clip_pixels,
            find_caption(sample.fields) if clip_pixels else None,
            sum(file.header.pages > 1 for file in files),
        )

    def _apply(self, view: View, decoded: Image.Image, field: ImageField) -> SizedImage:
        pixels, geometry = view.apply(decoded, self._patch_size)
        tokens = math.prod(geometry.processed_size) // self._patch_size**2
        described = {"source": field.source, **asdict(geometry)}
        name = grid_name(field.prefix, view.name, self._rules.kind)
        return SizedImage(name, pixels, described, tokens)


@contextmanager
def _naming_field(field: str) -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        raise SampleError(error.reason, error.detail, field) from None
