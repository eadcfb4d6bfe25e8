"""The worker's optional step before the tokenizer: CLIP's scores, and the filter on them."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from pipeline.clip.source import ClipSource
from pipeline.clip.stage import ClipStage, Scored
from pipeline.execution.attempt import Attempt
from pipeline.execution.device import DeviceQueue, fill
from pipeline.execution.preparing import Prepared
from pipeline.job.options import Job
from pipeline.model.engine import Engine

MOST_BATCH_BYTES = 128 << 20


class Scorer:
    def __init__(
        self, job: Job, source: ClipSource, engine: Engine, queue: DeviceQueue, cores: int
    ) -> None:
        self._engine, self._threshold = engine, job.min_clip_score
        self._beside_gpu = source.kind == "openvino" and engine.device.type == "cuda"
        self._queue = DeviceQueue(1) if self._beside_gpu else queue
        with engine.running():
            self._stage = ClipStage(
                source,
                labels=job.clip_labels,
                template=job.clip_template,
                embeddings=job.clip_embeddings,
                device=str(engine.device),
                threads=cores,
                precision=job.precision,
            )
        self.preprocess = self._stage.preprocess
        self.details = {
            "clip_" + name.removeprefix("clip_"): value
            for name, value in self._stage.details.items()
        }

    def sift(self, samples: Iterable[Prepared], attempt: Attempt) -> Iterator[Prepared]:
        """The samples that pass, with their new fields. Of several images the best one counts."""
        batches = fill(
            samples,
            lambda sample: (len(sample.clip_pixels), sample.size),
            (self._stage.batch_size, MOST_BATCH_BYTES),
        )
        for batch, (scored, seconds) in self._queue.map(self._score, batches, attempt):
            attempt.add_seconds("clip_beside" if self._beside_gpu else "clip", seconds)
            results = iter(scored)
            for sample in batch:
                own = {prefix: next(results) for prefix in sample.clip_pixels}
                if self._passes(sample.key, own.values(), attempt):
                    added = {p + name: data for p in own for name, data in own[p].fields.items()}
                    yield replace(sample, fields={**sample.fields, **added}, clip_pixels={})

    def _score(self, batch: Sequence[Prepared]) -> tuple[list[Scored], float]:
        pixels = [each for sample in batch for each in sample.clip_pixels.values()]
        captions = [sample.caption for sample in batch for _ in sample.clip_pixels]
        with self._engine.running(), nullcontext() if self._beside_gpu else self._engine.lock:
            start = time.perf_counter()
            return self._stage.score(pixels, captions), time.perf_counter() - start

    def _passes(self, key: str, scored: Iterable[Scored], attempt: Attempt) -> bool:
        score = max((each.score for each in scored if each.score is not None), default=None)
        if score is None:
            attempt.counts["no_caption"] += 1
            return True
        attempt.histograms["clip_scores"][f"{round(score, 2) + 0.0:.2f}"] += 1
        if self._threshold is not None and score < self._threshold:
            attempt.filter(key, "clip_score", score=score)
            return False
        return True
