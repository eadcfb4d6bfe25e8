"""What one sample adds to a run. Its images' headers tell, unless a step needs their hashes."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache

from pipeline.errors import SampleError
from pipeline.filters.candidate import Candidate
from pipeline.filters.removals import Removals
from pipeline.filters.selection import Selection
from pipeline.images.arrays import Size
from pipeline.images.containers import find_format, is_tiff, webp_size
from pipeline.images.decode import ImageLimits, read_header
from pipeline.job.options import Job
from pipeline.model.spec import EncoderSpec
from pipeline.output.codec import grid_kind
from pipeline.shards.fields import find_caption
from pipeline.shards.naming import Shard
from pipeline.shards.sample import Sample
from pipeline.threads import REQUEST_THREADS
from pipeline.tokenize.facts import ImageFacts
from pipeline.tokenize.members import ImageField, MemberRules
from pipeline.tokenize.preprocess import image_limits
from pipeline.tokenize.reuse import image_id, rule_of
from pipeline.tools.plan.earlier import EarlierShard
from pipeline.tools.plan.headers import BLOCK, MOST_READ, FieldHead

ENLARGED = 1.25
"""Rounding to the view's grid enlarges most images a little, which nobody needs to hear of."""
NPY_HEADER = 128
EMBEDDING_BYTES = 2 * 768
"""Assumed, since the length is known only once the CLIP model is loaded."""

Heads = Mapping[str, FieldHead]
Cost = Mapping[str, float]
"""`tokens` are all that are written. `encoded_tokens` and `flops` leave out the reused ones."""


class CostModel:
    def __init__(
        self,
        job: Job,
        spec: EncoderSpec,
        selection: Selection | None = None,
        removals: Removals | None = None,
        earlier: Callable[[Shard], EarlierShard] | None = None,
        passing: float = 1.0,
    ) -> None:
        """`passing` is the share that the CLIP filter keeps, of samples with no stored score."""
        self._job, self._spec, self._passing = job, spec, passing
        self._views = [(view, rule_of(str(view))) for view in job.views]
        self._rules = MemberRules(job, grid_kind(spec.codebook_size))
        self._selection, self._removals = selection or Selection(), removals
        self._earlier = earlier and lru_cache(2 * REQUEST_THREADS)(earlier)
        self._flops = cache(spec.flops)
        self._paths = [path.lower() for path in self._selection.paths]
        self.reads_images = bool(earlier or removals or job.filter or "sha256" in self._paths)
        embeddings = [NPY_HEADER + EMBEDDING_BYTES] * 2 if job.clip_embeddings else []
        self._clip_members = [32 + 48 * len(job.clip_labels), *embeddings] if job.clip else []

    def cost_of(self, shard: Shard, key: str, heads: Heads) -> Cost:
        data, unread = dict.fromkeys(heads, b""), {}
        for name, head in heads.items():
            if head.size > self._job.max_member_mb * 1e6:
                del data[name]
                unread[name] = SampleError("too_large", "see --max-member-mb")
            elif self._needs_all_of(name, head):
                data[name] = head.read(MOST_READ)
        return self._cost_or_skip(shard, Sample(key, data, unread=unread), heads)

    def cost_of_sample(self, shard: Shard, sample: Sample) -> Cost:
        heads = {name: FieldHead.of(data) for name, data in sample.fields.items()}
        return self._cost_or_skip(shard, sample, heads)

    def _needs_all_of(self, name: str, head: FieldHead) -> bool:
        is_named = any(path.startswith(name.lower()) for path in self._paths)
        return self.reads_images or is_named or (self._job.pages == "all" and is_tiff(head.head))

    def _cost_or_skip(self, shard: Shard, sample: Sample, heads: Heads) -> Cost:
        """In the order of `Preprocessor.prepare`."""
        try:
            images, limits = self._rules.images_of(sample), image_limits(self._job)
            facts = _HeaderFacts(sample, images, limits, self._grid_sizes, heads)
            candidate = Candidate(shard.name, sample.key, sample.fields, facts.column)
            if self._removals and candidate in self._removals:
                return {"removed": 1}
            if self._selection(candidate):
                return {"filtered": 1}
            earlier = self._earlier(shard) if self._earlier else None
            written, share = self._written(facts, earlier), self._passing_share(facts, earlier)
        except SampleError:
            return {"skipped": 1}
        return {"filtered": 1 - share, **{name: share * n for name, n in written.items()}}

    def _written(self, facts: _HeaderFacts, earlier: EarlierShard | None) -> Cost:
        plan, sums = self._rules.members_of(facts.sample), Counter(samples=1)
        members = [facts.heads[name].size for name in plan.copied]
        for image in plan.images:
            if not (size := facts.size(image)):
                if self._job.bad_image == "drop":
                    continue
                raise SampleError("corrupt_image", "its header cannot be read")
            stored = earlier.rules_for(facts.sample.key, facts.id_of(image)) if earlier else ()
            for (_, rule), (columns, rows) in zip(self._views, self._grid_sizes(size), strict=True):
                sums.update(tokens=rows * columns)
                if rule in stored:
                    sums.update(reused=1)
                else:
                    flops = round(self._flops((rows, columns)))
                    sums.update(encoded_tokens=rows * columns, flops=flops)
                members += [NPY_HEADER + self._spec.stored_bytes((rows, columns)), BLOCK]
            patch = self._spec.patch_size
            widest = max(view.geometry(size, patch).scaled_size[0] for view, _ in self._views)
            sums.update(images=1, enlarged=int(widest / size[0] >= ENLARGED))
            members += self._clip_members
        if not sums["images"] and not (self._job.keep_text_only and members):
            raise SampleError("no_image", "none of its images can be read")
        sums["output_bytes"] = sum(BLOCK + size + -size % BLOCK for size in members)
        return sums

    def _passing_share(self, facts: _HeaderFacts, earlier: EarlierShard | None) -> float:
        """The chance that --min-clip-score keeps the sample. A stored score settles it."""
        if (threshold := self._job.min_clip_score) is None or not facts.images:
            return 1
        if not earlier:
            return self._passing
        if not (caption := find_caption(facts.sample.fields)):
            return 1
        caption_sha256 = hashlib.sha256(caption.encode()).hexdigest()
        scores = [earlier.scores.get((facts.id_of(each), caption_sha256)) for each in facts.images]
        if any(score is not None and score >= threshold for score in scores):
            return 1
        return self._passing if None in scores else 0

    def _grid_sizes(self, size: Size) -> list[Size]:
        patch = self._spec.patch_size
        sizes = (view.geometry(size, patch).processed_size for view, _ in self._views)
        return [(width // patch, height // patch) for width, height in sizes]


class _HeaderFacts(ImageFacts):
    """For a sample whose images may not have been read. It fetches as much as a header takes."""

    def __init__(
        self,
        sample: Sample,
        images: Sequence[ImageField],
        limits: ImageLimits,
        sized: Callable[[Size], Sequence[Size]],
        heads: Heads,
    ) -> None:
        super().__init__(sample, images, limits, sized)
        self.heads = heads

    def size(self, image: ImageField) -> Size | None:
        if image not in self._sizes and self.sample.fields.get(image.source) == b"":
            try:
                self._sizes[image] = _image_size(self.heads[image.source], self._limits)
            except SampleError:
                self._sizes[image] = None
        return super().size(image)

    def id_of(self, image: ImageField) -> str:
        return image_id(self.sha256(image) or "", image.page)


def _image_size(field: FieldHead, limits: ImageLimits) -> tuple[int, int]:
    """Reads on where metadata comes before the size, or the size last, as in many TIFFs."""
    data = field.head or field.read(BLOCK)
    if find_format(data) == "WEBP" and len(data) < field.size and all(size := webp_size(data)):
        return size  # libwebp opens whole files only
    while True:
        try:
            return read_header(data, limits).size
        except SampleError as error:
            more = field.read(min(16 * len(data), MOST_READ))
            if error.reason not in ("corrupt_image", "truncated_image") or len(more) <= len(data):
                raise
            data = more
