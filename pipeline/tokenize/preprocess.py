"""From an input sample to the pixels that the encoder sees: filter, reuse, decode and size."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from PIL import Image

from pipeline.errors import SampleError
from pipeline.filters.candidate import Candidate
from pipeline.filters.removals import Removals
from pipeline.filters.selection import Selection
from pipeline.images.arrays import Size
from pipeline.images.decode import ImageLimits, OpenImage, count_pages
from pipeline.images.phash import perceptual_hash
from pipeline.images.views import View
from pipeline.job.options import Job
from pipeline.output.codec import GRID, grid_field_names, grid_name
from pipeline.output.table import SampleRow
from pipeline.shards.fields import find_caption
from pipeline.shards.sample import Sample
from pipeline.tokenize.facts import ImageFacts
from pipeline.tokenize.members import ImageField, MemberRules, Members
from pipeline.tokenize.prepared import LeftOut, Prepared, SizedImage
from pipeline.tokenize.reuse import KnownImage, StoredView, image_id, place_id, rule_of

Admit = Callable[[int], AbstractContextManager[object]]

MAX_SAMPLE_PIXELS = 400_000_000
"""Of a sample's several images under all views, which are in memory together."""


class Earlier(Protocol):
    def get(self, identity: str, /) -> KnownImage | None: ...


def image_limits(job: Job) -> ImageLimits:
    # An image that --max-aspect removes is filtered, and must not count as unreadable.
    filtered_first = job.max_aspect is not None and job.max_aspect <= job.aspect_limit
    return ImageLimits(
        round(job.max_megapixels * 1e6),
        math.inf if filtered_first else job.aspect_limit,
        job.allow_truncated,
    )


@dataclass
class _Progress:
    """One image on its way through `Preprocessor`."""

    size: Size | None = None
    phash: int | None = None
    grids: dict[str, StoredView | SizedImage] = field(default_factory=dict)
    """By the view's rule."""
    caption_sha256: str | None = None
    score: float | None = None
    clip_fields: Mapping[str, bytes] | None = None
    """Those of an earlier run, for the same caption."""
    clip_pixels: np.ndarray | None = None

    @classmethod
    def of(cls, known: KnownImage | None, caption: str | None) -> _Progress:
        """It starts with what earlier shards have for the image and this caption."""
        sha256 = hashlib.sha256(caption.encode()).hexdigest() if caption else None
        if known is None:
            return cls(caption_sha256=sha256)
        score, fields = known.score(sha256), known.fields(sha256)
        return cls(known.size, known.row.phash, dict(known.views), sha256, score, fields)


class Preprocessor:
    """Picklable, so that a child process can do its work."""

    def __init__(
        self,
        job: Job,
        patch_size: int,
        clip_preprocess: Callable[[Image.Image], np.ndarray] | None = None,
        kind: str = GRID,
        selection: Selection | None = None,
        removals: Removals | None = None,
    ) -> None:
        # Sorted as in the recipe, so that the order of the flags changes no byte.
        self._views = [(view, rule_of(str(view))) for view in sorted(job.views, key=str)]
        self._job, self._patch_size, self._rules = job, patch_size, MemberRules(job, kind)
        self._limits, self._clip_preprocess = image_limits(job), clip_preprocess
        self._selection, self._removals = selection or Selection(), removals

    def prepare(
        self,
        sample: Sample,
        shard: str = "",
        admit: Admit = nullcontext,
        earlier: Earlier | None = None,
    ) -> Prepared | LeftOut:
        """`admit(pixels)` surrounds the decoding of each image."""
        facts = self._facts_of(sample)
        candidate = Candidate(shard, sample.key, sample.fields, facts.column)
        if self._removals and candidate in self._removals:
            return LeftOut([SampleRow(sample.key, status="removed")])
        try:
            reason = self._selection(candidate)
            # What a sample that is not whole lacks may be what a filter has looked for.
            if reason and not (sample.problem and not sample.unread):
                rows = facts.rows(status="filtered", reason=reason)
                return LeftOut(rows, None, candidate.matched)
            facts.hash_images()
            result = self._prepare(facts, self._rules.members_of(sample), admit, earlier)
        except SampleError as error:
            facts.hash_images()
            rows = facts.rows(status="skipped", reason=error.reason, detail=error.detail)
            # A new one, because the traceback holds the sample and its pixels.
            result = LeftOut(rows, SampleError(error.reason, error.detail, error.field))
        return replace(result, matched=candidate.matched) if candidate.matched else result

    def known_images(self, sample: Sample, earlier: Earlier) -> dict[str, KnownImage]:
        """The part of `earlier` that `prepare` can ask for, which a child process is sent."""
        facts = self._facts_of(sample)
        names = (name for image in facts.images for name in _identities(facts, image))
        return {name: known for name in names if (known := earlier.get(name))}

    def _facts_of(self, sample: Sample) -> ImageFacts:
        images = []
        with suppress(SampleError):  # `members_of` raises it again.
            images = self._rules.images_of(sample)
        return ImageFacts(sample, images, self._limits, self._grid_sizes)

    def _grid_sizes(self, size: Size) -> list[Size]:
        patch = self._patch_size
        sizes = (view.geometry(size, patch).processed_size for view, _ in self._views)
        return [(width // patch, height // patch) for width, height in sizes]

    def _prepare(
        self, facts: ImageFacts, members: Members, admit: Admit, earlier: Earlier | None
    ) -> Prepared | LeftOut:
        sample, dropped = facts.sample, dict(members.unread)
        is_scored = bool(self._clip_preprocess and members.images)
        caption = find_caption(sample.fields) if is_scored else None
        work = {
            image: _Progress.of(self._look_up(facts, image, earlier), caption)
            for image in members.images
        }
        if self._is_known_to_score_low(work.values()):
            rows = self._rows(facts, work, dropped)
            return LeftOut([row._replace(status="filtered", reason="clip_score") for row in rows])

        rescores = is_scored and any(own.clip_fields is None for own in work.values())
        undone = {i: own for i, own in work.items() if rescores or not self._is_complete(own)}
        self._decode(sample, undone, rescores, dropped, admit)

        kept = {image: own for image, own in work.items() if image not in dropped}
        lost = {image.source for image in dropped} - {image.source for image in kept}
        copied = {name: sample.fields[name] for name in members.copied if name not in lost}
        if dropped and not kept and not (self._job.keep_text_only and copied):
            raise next(iter(dropped.values()))
        grids, images, reused = self._grid_fields(kept)
        return Prepared(
            key=sample.key,
            fields=grids | copied | ({} if rescores else _clip_fields(kept)),
            images=images,
            clip_pixels={
                i.prefix: own.clip_pixels for i, own in kept.items() if own.clip_pixels is not None
            },
            caption=caption,
            several_pages=sum(
                i.page is None and count_pages(sample.fields[i.source]) > 1 for i in kept
            ),
            dropped={image.name: error for image, error in dropped.items()},
            rows=self._rows(facts, work, dropped),
            reused=reused,
        )

    def _is_known_to_score_low(self, images: Collection[_Progress]) -> bool:
        threshold = self._job.min_clip_score
        if threshold is None or not images:
            return False
        return all(image.score is not None and image.score < threshold for image in images)

    def _rows(
        self,
        facts: ImageFacts,
        work: Mapping[ImageField, _Progress],
        dropped: Mapping[ImageField, SampleError],
    ) -> list[SampleRow]:
        def row(image: ImageField) -> SampleRow:
            if error := dropped.get(image):
                return facts.row(image, reason=error.reason, detail=error.detail)
            own = work[image]
            width, height = own.size or (None, None)
            return facts.row(
                image,
                width=width,
                height=height,
                phash=own.phash,
                tokens=own.size and facts.tokens(own.size),
                clip_score=own.score,
                caption_sha256=own.caption_sha256,
            )

        return list(map(row, facts.images)) or [SampleRow(facts.sample.key)]

    def _look_up(
        self, facts: ImageFacts, image: ImageField, earlier: Earlier | None
    ) -> KnownImage | None:
        """An image that is over this job's limits is left to the decoder, which says so."""
        known = earlier and next(filter(None, map(earlier.get, _identities(facts, image))), None)
        if not known or not (size := known.size):
            return None
        fits = max(size) <= self._limits.max_aspect * min(size)
        return known if fits and math.prod(size) <= self._limits.max_pixels else None

    def _is_complete(self, image: _Progress) -> bool:
        return image.phash is not None and all(rule in image.grids for _, rule in self._views)

    def _decode(
        self,
        sample: Sample,
        work: Mapping[ImageField, _Progress],
        for_clip: bool,
        dropped: dict[ImageField, SampleError],
        admit: Admit,
    ) -> None:
        """Adds to each image's progress what it lacks."""
        # Every header comes first, so that a bad one costs no decoding.
        files = dict(self._open(sample, list(work), dropped))
        self._check_pixels([file.header.size for file in files.values()])
        for image, file in files.items():
            with self._blaming(image, dropped), admit(math.prod(file.header.size)):
                decoded, own = file.decode(), work[image]
                if own.size != decoded.size:  # Release 0.1.0 ignored an AVIF's crop box.
                    own.grids.clear()
                own.size, own.phash = decoded.size, perceptual_hash(decoded)
                for view, rule in self._views:
                    if rule not in own.grids:
                        own.grids[rule] = self._apply(view, decoded)
                if for_clip and self._clip_preprocess:
                    own.clip_pixels = self._clip_preprocess(decoded)
                del decoded

    def _open(
        self, sample: Sample, images: Sequence[ImageField], dropped: dict[ImageField, SampleError]
    ) -> Iterator[tuple[ImageField, OpenImage]]:
        for image in images:
            with self._blaming(image, dropped):
                file = OpenImage(sample.fields[image.source], self._limits, image.page or 0)
                if image.page:
                    file.release()
                yield image, file

    def _check_pixels(self, sizes: Sequence[Size]) -> None:
        pixels = 0
        for size in sizes if len(sizes) > 1 else ():
            with suppress(SampleError):  # The view refuses it again, and names the image.
                pixels += sum(map(math.prod, self._grid_sizes(size))) * self._patch_size**2
        if pixels > MAX_SAMPLE_PIXELS:
            raise SampleError(
                "too_large",
                f"the sample's {len(sizes):,} images have {pixels:,} pixels once they are sized, "
                f"over the limit of {MAX_SAMPLE_PIXELS:,}; use a smaller --view",
            )

    def _apply(self, view: View, decoded: Image.Image) -> SizedImage:
        pixels, geometry = view.apply(decoded, self._patch_size)
        tokens = math.prod(geometry.processed_size) // self._patch_size**2
        return SizedImage("", pixels, asdict(geometry), tokens)

    def _grid_fields(
        self, kept: Mapping[ImageField, _Progress]
    ) -> tuple[dict[str, bytes], list[SizedImage], list[tuple[int, int]]]:
        """As `Prepared` has them: the grids' fields, the images to encode, and those reused."""
        fields: dict[str, bytes] = {}
        images, reused = [], []
        for image, own in kept.items():
            origin: dict[str, Any] = {"source": image.source}
            origin |= {} if image.page is None else {"page": image.page}
            for view, rule in self._views:
                name, grid = grid_name(image.prefix, view.name, self._rules.kind), own.grids[rule]
                geometry, data = {**origin, **grid.geometry}, (b"", b"")
                if isinstance(grid, SizedImage):
                    images.append(SizedImage(name, grid.pixels, geometry, grid.tokens))
                else:
                    data = grid.array, json.dumps(geometry).encode()
                    reused.append(grid.shape)
                fields.update(zip(grid_field_names(name), data, strict=True))
        return fields, images, reused

    @contextmanager
    def _blaming(self, image: ImageField, dropped: dict[ImageField, SampleError]) -> Iterator[None]:
        """An error in the block gets the image's name, and costs that image or its sample."""
        try:
            yield
        except SampleError as error:
            named = SampleError(error.reason, error.detail, image.name)
            if self._job.bad_image != "drop":
                raise named from None
            dropped[image] = named


def _clip_fields(kept: Mapping[ImageField, _Progress]) -> dict[str, bytes]:
    return {
        image.prefix + name: data
        for image, own in kept.items()
        for name, data in (own.clip_fields or {}).items()
    }


def _identities(facts: ImageFacts, image: ImageField) -> list[str]:
    sha256 = facts.sha256(image)
    return [image_id(sha256, image.page), place_id(facts.sample.key, image.name)] if sha256 else []
