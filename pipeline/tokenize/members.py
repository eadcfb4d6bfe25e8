"""Which fields of an input sample are tokenized, and which are copied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pipeline.errors import SampleError
from pipeline.images.containers import is_tiff
from pipeline.images.decode import count_pages, is_image_field
from pipeline.job.options import Job
from pipeline.output.codec import CLIP_FIELDS, GRID, grid_field_names, grid_name, image_prefix
from pipeline.shards.sample import Sample
from pipeline.wording import some

MAX_IMAGES = 1024
"""In one sample, where each page counts."""


@dataclass(frozen=True)
class ImageField:
    source: str
    """The input's field, which all the pages of a TIFF share."""
    prefix: str
    """Of the fields that it gives. It is empty, or ends in a dot: `left.`."""
    page: int | None = None
    """Set where pages are numbered: for a TIFF under `--pages all`."""

    @property
    def name(self) -> str:
        """Distinct within its sample. Page 2 of `scan.tiff` is `scan.2.tiff`."""
        return self.source if self.page is None else self.prefix + self.source.rpartition(".")[2]


@dataclass(frozen=True)
class Members:
    images: Sequence[ImageField]
    copied: Sequence[str]
    unread: Mapping[ImageField, SampleError]
    """The images whose bytes the shard did not give, which only `--bad-image drop` accepts."""


class MemberRules:
    def __init__(self, job: Job, kind: str = GRID) -> None:
        self._job, self._views, self.kind = job, sorted(job.views, key=str), kind
        self._named = {name.lower() for name in job.images}
        self._dropped = {name.lower() for name in job.drop}

    def image_fields(self, sample: Sample) -> list[str]:
        return [name for name in sample.fields if self._is_tokenized(name, sample)]

    def images_of(self, sample: Sample) -> list[ImageField]:
        """Every image and page, also those in `sample.unread`. SampleError if they are too many."""
        sources = [n for n in {**sample.fields, **sample.unread} if self._is_tokenized(n, sample)]
        sharers = Counter(image_prefix(name).lower() for name in sources)
        images = []
        for name in sources:
            prefix = image_prefix(name, is_unique=sharers[image_prefix(name).lower()] == 1)
            if self._job.pages == "all" and is_tiff(data := sample.fields.get(name, b"")):
                pages = range(min(count_pages(data), MAX_IMAGES + 1))
                images += [ImageField(name, f"{prefix}{page}.", page) for page in pages]
            else:
                images.append(ImageField(name, prefix))
            if len(images) > MAX_IMAGES:
                raise SampleError("too_large", f"the sample has over {MAX_IMAGES:,} images")
        return images

    def members_of(self, sample: Sample) -> Members:
        """Raises SampleError for a sample that cannot be written."""
        self._check_whole(sample)
        images = self.images_of(sample)
        sources = {image.source for image in images}
        copied = [
            name
            for name in sample.fields
            if name.lower() not in self._dropped and (self._job.keep_images or name not in sources)
        ]
        if not images and not (self._job.keep_text_only and copied):
            raise SampleError("no_image", self._explain_no_image(sample))
        names = Counter(name.lower() for name in (*copied, *self._generated(images)))
        if twice := next((name for name, count in names.items() if count > 1), None):
            detail = f"the output would have the field {twice} twice; leave it out with --drop"
            raise SampleError("duplicate_key", detail, twice)
        unread = {
            each: sample.unread[each.source] for each in images if each.source in sample.unread
        }
        return Members([each for each in images if each not in unread], copied, unread)

    def _check_whole(self, sample: Sample) -> None:
        if sample.problem and not sample.unread:
            raise sample.problem
        for name, error in sample.unread.items():
            if self._is_tokenized(name, sample):
                is_needed = self._job.bad_image == "skip"
            else:
                is_needed = name.lower() not in self._dropped
            if is_needed:
                raise error

    def _is_tokenized(self, field: str, sample: Sample) -> bool:
        name = field.lower()
        if self._named:
            return name in self._named or sample.columns.get(field, "").lower() in self._named
        is_image = is_image_field(name, codecs=self._job.heic_jxl is not False)
        return is_image and name not in self._dropped

    def _explain_no_image(self, sample: Sample) -> str:
        wanted = f" named {' or '.join(self._job.images)}" if self._named else ""
        has = f"only the fields {some(list(sample.fields), 8)}" if sample.fields else "and no field"
        return (
            f"the sample has no image{wanted}, {has}; name its image with --images, or keep such "
            "samples with --keep-text-only"
        )

    def _generated(self, images: Sequence[ImageField]) -> Iterator[str]:
        clip_fields = CLIP_FIELDS[: 3 if self._job.clip_embeddings else 1] if self._job.clip else ()
        for image in images:
            yield from (image.prefix + name for name in clip_fields)
            for view in self._views:
                yield from grid_field_names(grid_name(image.prefix, view.name, self.kind))
