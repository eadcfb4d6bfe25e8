"""What one sample adds to a run, from its images' headers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from pipeline.errors import SampleError
from pipeline.images.containers import find_format, is_tiff, webp_size
from pipeline.images.decode import ImageLimits, read_header
from pipeline.job.options import Job
from pipeline.model.spec import EncoderSpec
from pipeline.shards.sample import Sample
from pipeline.tokenize.members import MemberRules
from pipeline.tokenize.preprocess import image_limits
from pipeline.tokenize.selection import size_filter
from pipeline.tools.plan.headers import BLOCK, MOST_READ, FieldHead

ENLARGED = 1.25
"""Rounding to the view's grid enlarges most images a little, which nobody needs to hear of."""
NPY_HEADER = 128
EMBEDDING_BYTES = 2 * 768
"""Assumed, since the length is known only once the CLIP model is loaded."""


class CostModel:
    def __init__(self, job: Job, spec: EncoderSpec) -> None:
        self._job, self._spec, self._views = job, spec, job.views
        self._rules, self._size_filter = MemberRules(job), size_filter(job)
        embeddings = [NPY_HEADER + EMBEDDING_BYTES] * 2 if job.clip_embeddings else []
        self._clip_members = [32 + 48 * len(job.clip_labels), *embeddings] if job.clip else []

    def cost_of(self, key: str, fields: Mapping[str, FieldHead]) -> Mapping[str, float]:
        data, unread = dict.fromkeys(fields, b""), {}
        for name, field in fields.items():
            if field.size > self._job.max_member_mb * 1e6:
                del data[name]
                unread[name] = SampleError("too_large", "see --max-member-mb")
            elif self._job.pages == "all" and is_tiff(field.head):
                data[name] = field.read(MOST_READ)
        return self._cost_or_skip(Sample(key, data, unread=unread), fields)

    def cost_of_sample(self, sample: Sample) -> Mapping[str, float]:
        heads = {name: FieldHead.of(data) for name, data in sample.fields.items()}
        return self._cost_or_skip(sample, heads)

    def _cost_or_skip(self, sample: Sample, fields: Mapping[str, FieldHead]) -> Mapping[str, float]:
        try:
            return self._cost_of(sample, fields)
        except SampleError:
            return {"skipped": 1}

    def _cost_of(self, sample: Sample, fields: Mapping[str, FieldHead]) -> Mapping[str, float]:
        patch_size, limits = self._spec.patch_size, image_limits(self._job)
        plan = self._rules.members_of(sample)
        sums = Counter(samples=1)
        members = [fields[name].size for name in plan.copied]
        for image in plan.images:
            try:
                if image.page:
                    size = read_header(sample.fields[image.source], limits, image.page).size
                else:
                    size = _image_size(fields[image.source], limits)
            except SampleError:
                if self._job.bad_image == "drop":
                    continue
                raise
            if self._size_filter.reason_for(size):
                return {"filtered": 1}
            scale = 0.0
            for view in self._views:
                geometry = view.geometry(size, patch_size)
                columns, rows = (side // patch_size for side in geometry.processed_size)
                tokens = rows * columns
                sums.update(tokens=tokens, flops=round(self._spec.flops((rows, columns))))
                members += [NPY_HEADER + self._spec.stored_bytes((rows, columns)), BLOCK]
                scale = max(scale, geometry.scaled_size[0] / size[0])
            sums.update(images=1, enlarged=int(scale >= ENLARGED))
            members += self._clip_members
        if not sums["images"] and not (self._job.keep_text_only and members):
            return {"skipped": 1}
        sums["output_bytes"] = sum(BLOCK + size + -size % BLOCK for size in members)
        return sums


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
