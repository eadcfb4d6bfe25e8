"""From an input sample to pixels: which fields are images, and what their outputs are called."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from pipeline.errors import SampleError
from pipeline.images.decode import ImageLimits, OpenImage, is_image_field
from pipeline.images.views import View
from pipeline.job.options import Job
from pipeline.shards.read import Sample

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image

CLIP_FIELDS = ("clip.json", "clip.image.npy", "clip.text.npy")
_CAPTION_FIELDS = ("txt", "text", "caption")

Admit = Callable[[int], AbstractContextManager[object]]


@dataclass(frozen=True)
class ImageField:
    source: str
    prefix: str
    """Empty, or with its closing dot: `left.`."""

    def tokens_name(self, view: View) -> str:
        """Without `.npy` or `.json`."""
        return f"{self.prefix}{view.name + '.' if view.name else ''}tokens"


@dataclass(frozen=True)
class SamplePlan:
    images: Sequence[ImageField]
    copied: Sequence[str]


@dataclass(frozen=True)
class Picture:
    """An image under a view."""

    name: str
    pixels: np.ndarray
    description: bytes
    tokens: int


@dataclass(frozen=True)
class Prepared:
    key: str
    fields: Mapping[str, bytes]
    pictures: Sequence[Picture]
    clip_pixels: Mapping[str, np.ndarray]
    """By the prefix of the image's fields."""
    caption: str | None
    several_pages: int

    @property
    def tokens(self) -> int:
        return sum(picture.tokens for picture in self.pictures)

    @property
    def size(self) -> int:
        arrays = [*(picture.pixels for picture in self.pictures), *self.clip_pixels.values()]
        return sum(map(len, self.fields.values())) + sum(array.nbytes for array in arrays)


@dataclass(frozen=True)
class LeftOut:
    """Skipped for an error, or filtered for the name of a filter."""

    key: str
    cause: SampleError | str
    size: int = 0


class SampleRules:
    """Picklable, so that a child process can apply them."""

    def __init__(
        self,
        job: Job,
        patch_size: int,
        clip_preprocess: Callable[[Image.Image], np.ndarray] | None = None,
    ) -> None:
        # Sorted as in the recipe, so that the order of the flags changes no byte.
        self.views, self.patch_size = sorted(job.views, key=str), patch_size
        # What the filter would remove is filtered, and must not count as a failure.
        filtered_first = job.max_aspect is not None and job.max_aspect <= job.aspect_limit
        self.limits = ImageLimits(
            round(job.max_megapixels * 1e6),
            math.inf if filtered_first else job.aspect_limit,
            job.allow_truncated,
        )
        self._job = job
        self._named = {name.lower() for name in job.images}
        self._dropped = {name.lower() for name in job.drop}
        self._clip_preprocess = clip_preprocess

    def plan(self, sample: Sample) -> SamplePlan:
        """Raises SampleError for a sample that cannot be written."""
        if sample.problem:
            raise sample.problem
        sources = [name for name in sample.fields if self._is_tokenized(name.lower())]
        if not sources:
            wanted = f" named {' or '.join(self._job.images)}" if self._named else ""
            has = ", ".join(sample.fields)
            raise SampleError("no_image", f"the sample has no image{wanted}, only the fields {has}")
        stems = Counter(_stem(name).lower() for name in sources)
        images = [
            ImageField(name, _stem(name) if stems[_stem(name).lower()] == 1 else name + ".")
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
        return SamplePlan(images, copied)

    def filter_for(self, size: tuple[int, int]) -> str | None:
        """The filter that removes an image of this size."""
        if self._job.min_side and min(size) < self._job.min_side:
            return "min_side"
        if self._job.max_aspect and max(size) > self._job.max_aspect * min(size):
            return "max_aspect"
        return None

    def prepare(self, sample: Sample, admit: Admit = nullcontext) -> Prepared | LeftOut:
        """`admit(pixels)` surrounds the decoding of each image."""
        try:
            return self._prepare(sample, admit)
        except SampleError as error:
            # A new one, because the traceback holds the sample and its pixels.
            return LeftOut(sample.key, SampleError(error.reason, error.detail, error.field))

    def _prepare(self, sample: Sample, admit: Admit) -> Prepared | LeftOut:
        plan, opened = self.plan(sample), []
        for image in plan.images:
            with _blaming(image.source):
                opened.append(OpenImage(sample.fields[image.source], self.limits))
            if reason := self.filter_for(opened[-1].header.size):
                return LeftOut(sample.key, reason)
        pictures, clip_pixels = [], {}
        for image, file in zip(plan.images, opened, strict=True):
            with _blaming(image.source), admit(math.prod(file.header.size)):
                decoded = file.decode()
                pictures += [self._picture(image, decoded, view) for view in self.views]
                if self._clip_preprocess:
                    clip_pixels[image.prefix] = self._clip_preprocess(decoded)
                del decoded
        return Prepared(
            sample.key,
            {name: sample.fields[name] for name in plan.copied},
            pictures,
            clip_pixels,
            find_caption(sample.fields) if clip_pixels else None,
            sum(file.header.pages > 1 for file in opened),
        )

    def _picture(self, image: ImageField, decoded: Image.Image, view: View) -> Picture:
        pixels, geometry = view.apply(decoded, self.patch_size)
        description = json.dumps({"source": image.source, **asdict(geometry)}).encode()
        tokens = math.prod(geometry.processed_size) // self.patch_size**2
        return Picture(image.tokens_name(view), pixels, description, tokens)

    def _is_tokenized(self, name: str) -> bool:
        if self._named:
            return name in self._named
        return is_image_field(name) and name not in self._dropped

    def _generated(self, images: Sequence[ImageField]) -> Iterator[str]:
        clip_fields = CLIP_FIELDS[: 3 if self._job.clip_embeddings else 1] if self._job.clip else ()
        for image in images:
            yield from (image.prefix + name for name in clip_fields)
            for view in self.views:
                yield from (image.tokens_name(view) + end for end in (".npy", ".json"))


def find_caption(fields: Mapping[str, bytes]) -> str | None:
    """The field `txt`, `text` or `caption`, or else `caption` in the field `json`."""
    lowered = {name.lower(): data for name, data in fields.items()}
    for name in _CAPTION_FIELDS:
        if (data := lowered.get(name)) is not None:
            wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
            return data.decode("utf-16" if wide else "utf-8-sig", "replace").strip() or None
    try:
        caption = json.loads(lowered["json"])["caption"]
        return caption.encode(errors="replace").decode().strip() or None
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        return None


def _stem(field: str) -> str:
    return "".join(field.rpartition(".")[:2])


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        raise SampleError(error.reason, error.detail, field) from None
