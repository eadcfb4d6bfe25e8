"""From an input sample to the pixels that the encoder sees: filter, decode, and apply the views."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from itertools import product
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

MAX_SAMPLE_PIXELS = 400_000_000
"""Of a sample's several images under all views, which are in memory together."""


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
    dropped: Mapping[str, SampleError] = field(default_factory=dict)
    """Why `--bad-image drop` left images out, by `ImageField.name`."""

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
    files, limits = MemberRules(job).image_files, image_limits(job)
    return SizeFilter(job.min_side, job.max_aspect, files, limits, job.bad_image == "drop")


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
        self._drops_bad_images, self._keeps_text = job.bad_image == "drop", job.keep_text_only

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
        images, clip_pixels, dropped = [], {}, dict(members.unread)
        # Every header comes first, so that a bad one costs no decoding.
        files = dict(self._open(sample, members.images, dropped))
        self._check_pixels([file.header.size for file in files.values()])
        for image, file in files.items():
            with self._blaming(image, dropped), admit(math.prod(file.header.size)):
                decoded = file.decode()
                sized = [self._apply(view, decoded, image) for view in self._views]
                if self._clip_preprocess:
                    clip_pixels[image.prefix] = self._clip_preprocess(decoded)
                images += sized
                del decoded
        kept = [image for image in files if image not in dropped]
        lost = {image.source for image in dropped} - {image.source for image in kept}
        fields = {name: sample.fields[name] for name in members.copied if name not in lost}
        if dropped and not kept and not (self._keeps_text and fields):
            raise next(iter(dropped.values()))
        return Prepared(
            sample.key,
            fields,
            images,
            clip_pixels,
            find_caption(sample.fields) if clip_pixels else None,
            sum(image.page is None and files[image].header.pages > 1 for image in kept),
            {image.name: error for image, error in dropped.items()},
        )

    def _open(
        self, sample: Sample, images: Sequence[ImageField], dropped: dict[ImageField, SampleError]
    ) -> Iterator[tuple[ImageField, OpenImage]]:
        for image in images:
            with self._blaming(image, dropped):
                file = OpenImage(sample.fields[image.source], self._limits, image.page or 0)
                if image.page:
                    file.release()
                yield image, file

    def _check_pixels(self, sizes: Sequence[tuple[int, int]]) -> None:
        pixels = 0
        for size, view in product(sizes if len(sizes) > 1 else (), self._views):
            with suppress(SampleError):  # The view refuses it again, and names the image.
                pixels += math.prod(view.geometry(size, self._patch_size).processed_size)
        if pixels > MAX_SAMPLE_PIXELS:
            raise SampleError(
                "too_large",
                f"the sample's {len(sizes):,} images have {pixels:,} pixels once they are sized, "
                f"over the limit of {MAX_SAMPLE_PIXELS:,}; use a smaller --view",
            )

    def _apply(self, view: View, decoded: Image.Image, image: ImageField) -> SizedImage:
        pixels, geometry = view.apply(decoded, self._patch_size)
        tokens = math.prod(geometry.processed_size) // self._patch_size**2
        page = {} if image.page is None else {"page": image.page}
        described = {"source": image.source, **page, **asdict(geometry)}
        name = grid_name(image.prefix, view.name, self._rules.kind)
        return SizedImage(name, pixels, described, tokens)

    @contextmanager
    def _blaming(self, image: ImageField, dropped: dict[ImageField, SampleError]) -> Iterator[None]:
        """An error in the block gets the image's name, and costs that image or its sample."""
        try:
            yield
        except SampleError as error:
            named = SampleError(error.reason, error.detail, image.name)
            if not self._drops_bad_images:
                raise named from None
            dropped[image] = named
