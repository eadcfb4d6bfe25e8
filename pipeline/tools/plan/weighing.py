"""What one sample adds to a run, from its images' headers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from pipeline.errors import SampleError
from pipeline.execution.preparing import SampleRules
from pipeline.images.containers import find_format, webp_size
from pipeline.images.decode import ImageLimits, read_header
from pipeline.job.options import Job
from pipeline.model.config import TokenizerConfig
from pipeline.shards.read import Sample
from pipeline.tools.plan.peeking import BLOCK, MOST_READ, Field

ENLARGED = 1.25
"""Rounding to the view's grid enlarges most images a little, which nobody needs to hear of."""
NPY_HEADER = 128
EMBEDDING_BYTES = 2 * 768
"""Assumed, since the length is known only once the CLIP model is loaded."""


class Scales:
    def __init__(self, job: Job, config: TokenizerConfig) -> None:
        self._job, self._config = job, config
        self._rules = SampleRules(job, config.patch_size)
        self._id_bytes = 2 if config.num_embeddings <= 1 << 16 else 4
        embeddings = [NPY_HEADER + EMBEDDING_BYTES] * 2 if job.clip_embeddings else []
        self._clip_members = [32 + 48 * len(job.clip_labels), *embeddings] if job.clip else []

    def weigh(self, key: str, fields: Mapping[str, Field]) -> Mapping[str, float]:
        try:
            return self._weigh(key, fields)
        except SampleError:
            return {"skipped": 1}

    def _weigh(self, key: str, fields: Mapping[str, Field]) -> Mapping[str, float]:
        rules, config = self._rules, self._config
        plan = rules.plan(Sample(key, dict.fromkeys(fields, b"")))
        if max(field.size for field in fields.values()) > self._job.max_member_mb * 1e6:
            return {"skipped": 1}
        sums = Counter(samples=1)
        members = [fields[name].size for name in plan.copied]
        for image in plan.images:
            size = _image_size(fields[image.source], rules.limits)
            if rules.filter_for(size):
                return {"filtered": 1}
            scale = 0.0
            for view in rules.views:
                geometry = view.geometry(size, config.patch_size)
                tokens = math.prod(geometry.processed_size) // config.patch_size**2
                sums.update(tokens=tokens, flops=round(config.flops(tokens)))
                members += [NPY_HEADER + tokens * self._id_bytes, BLOCK]
                scale = max(scale, geometry.scaled_size[0] / size[0])
            sums.update(images=1, enlarged=int(scale >= ENLARGED))
            members += self._clip_members
        sums["output_bytes"] = sum(BLOCK + size + -size % BLOCK for size in members)
        return sums


def _image_size(field: Field, limits: ImageLimits) -> tuple[int, int]:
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
