"""The worker's optional step before the encoder: CLIP's scores."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from pipeline.clip.source import ClipSource
from pipeline.clip.stage import ClipStage, Scored
from pipeline.execution.attempt import Attempt
from pipeline.job.options import Job
from pipeline.model.spec import ImageEncoder
from pipeline.tokenize.batching import DeviceQueue, batch_within
from pipeline.tokenize.prepared import Prepared

MOST_BATCH_BYTES = 128 << 20


class Scorer:
    def __init__(
        self, job: Job, source: ClipSource, encoder: ImageEncoder, queue: DeviceQueue, cores: int
    ) -> None:
        self._encoder = encoder
        self._beside_gpu = source.kind == "openvino" and encoder.device.type == "cuda"
        self._queue = DeviceQueue(1) if self._beside_gpu else queue
        with encoder.running():
            self._stage = ClipStage(
                source,
                labels=job.clip_labels,
                template=job.clip_template,
                embeddings=job.clip_embeddings,
                device=str(encoder.device),
                threads=cores,
                precision=job.precision,
            )
        self.preprocess = self._stage.preprocess
        self.details = {
            "clip_" + name.removeprefix("clip_"): value
            for name, value in self._stage.details.items()
        }

    def close(self, wait: bool) -> None:
        self._queue.close(wait)

    def score(self, samples: Iterable[Prepared], attempt: Attempt) -> Iterator[Prepared]:
        """The samples with their new fields and scores. One whose scores are reused just passes."""
        batches = batch_within(
            samples,
            lambda sample: (len(sample.clip_pixels), sample.size),
            (self._stage.batch_size, MOST_BATCH_BYTES),
        )
        for batch, (scored, seconds) in self._queue.map(self._score, batches, attempt.liveness):
            attempt.stats.add_seconds("clip_beside" if self._beside_gpu else "clip", seconds)
            results = iter(scored)
            for sample in batch:
                own = {prefix: next(results) for prefix in sample.clip_pixels}
                yield _with_scores(sample, own) if own else sample

    def _score(self, batch: Sequence[Prepared]) -> tuple[list[Scored], float]:
        pixels = [each for sample in batch for each in sample.clip_pixels.values()]
        captions = [sample.caption for sample in batch for _ in sample.clip_pixels]
        seconds = []

        @contextmanager
        def on_device() -> Iterator[None]:
            with self._encoder.running(), nullcontext() if self._beside_gpu else self._encoder.lock:
                start = time.perf_counter()
                yield
                seconds.append(time.perf_counter() - start)

        return self._stage.score(pixels, captions, on_device), sum(seconds)


def _with_scores(sample: Prepared, scored: Mapping[str, Scored]) -> Prepared:
    added = {prefix + n: data for prefix in scored for n, data in scored[prefix].fields.items()}
    scores = (each.score for each in scored.values())
    rows = [row if row.is_dropped else row._replace(clip_score=next(scores)) for row in sample.rows]
    return replace(sample, fields={**sample.fields, **added}, clip_pixels={}, rows=rows)
