"""The worker of `shardtok run`: it holds the model, and turns one shard into another."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from pipeline.errors import DeviceError, SampleError, ShardError
from pipeline.execution.attempt import Attempt
from pipeline.execution.decoding import Decoders
from pipeline.execution.device import DeviceQueue, fill
from pipeline.execution.preparing import LeftOut, Prepared, SampleRules
from pipeline.execution.task import Seat
from pipeline.job.options import Job
from pipeline.model.source import ModelSource
from pipeline.output.runs import library_versions
from pipeline.shards.read import read_samples
from pipeline.shards.write import ShardWriter, npy_bytes

if TYPE_CHECKING:
    from pipeline.clip.source import ClipSource
    from pipeline.model.engine import Encoded, Engine

log = logging.getLogger(__name__)

LEAST_WINDOW_BYTES = 32 << 20
MOST_BATCH_BYTES = 256 << 20
"""Large copied fields end a batch before its tokens do."""
_LIMITS = {"max_skipped", "allow_truncated", "max_member_mb", "max_megapixels", "aspect_limit"}


def load_engine(job: Job, source: ModelSource, digest: str, seat: Seat) -> Engine:
    import torch

    from pipeline.model.engine import Engine

    on_gpu = seat.device != "cpu" and torch.cuda.is_available()
    if seat.device == "cuda" and not on_gpu:
        if os.path.exists("/dev/nvidiactl"):
            raise DeviceError(
                f"this node has a GPU that PyTorch {torch.__version__} cannot use. Check the "
                "driver and PyTorch's build, or pass --gpus-per-worker 0"
            )
        log.warning("A node declares a GPU that it does not have, so its CPU does the work.")
    torch.set_num_threads(min(seat.cores, 4) if on_gpu else seat.cores)
    return Engine(
        source,
        device="cuda" if on_gpu else "cpu",
        precision=job.precision,
        token_budget=job.token_budget,
        digest=digest,
        compile=job.compile,
    )


class TokenWorker:
    def __init__(
        self,
        job: Job,
        source: ModelSource,
        digest: str,
        clip: ClipSource | None,
        seat: Seat,
        load_engine: Callable[[Job, ModelSource, str, Seat], Engine] = load_engine,
    ) -> None:
        self._job, patch_size = job, source.config.patch_size
        self._id_type = "<u2" if source.config.num_embeddings <= 1 << 16 else "<u4"
        self._engine = engine = load_engine(job, source, digest, seat)
        on_gpu = engine.device.type == "cuda"
        self._device = DeviceQueue(2 if on_gpu else 1)
        self._scorer = None
        if clip:
            from pipeline.execution.scoring import Scorer

            self._scorer = Scorer(job, clip, engine, self._device, seat.cores)
        self._decoders = Decoders(
            SampleRules(job, patch_size, self._scorer.preprocess if self._scorer else None),
            job.decode_threads or seat.cores,
            max(LEAST_WINDOW_BYTES, 2 * engine.token_budget * 3 * patch_size**2),
        )
        self._settings = {
            "threads": seat.cores,
            "decode_threads": self._decoders.threads,
            **job.model_dump(include=_LIMITS),
            **library_versions("shardtok", "torch", "pillow"),
            **(self._scorer.details if self._scorer else {}),
        }

    def process(self, attempt: Attempt) -> None:
        samples = read_samples(
            attempt.stream,
            max_member_bytes=round(self._job.max_member_mb * 1e6),
            allow_truncated=self._job.allow_truncated,
            on_cut=lambda detail: _note_cut(attempt, detail),
        )
        with (
            closing(self._decoders.map_ahead(samples, attempt)) as results,
            attempt.spool.create(attempt.shard.name) as file,
            ShardWriter(file) as tar,
        ):
            kept = _keep(results, attempt)
            if self._scorer:
                kept = self._scorer.sift(kept, attempt)
            batches = fill(kept, _load, (self._engine.token_budget, MOST_BATCH_BYTES))
            for batch, encoded in self._device.map(self._encode, batches, attempt):
                with attempt.timed("write"):
                    self._write(batch, encoded, tar, attempt)
        self._judge(attempt)
        if not attempt.counts["written"]:
            attempt.spool.discard(attempt.shard.name)
        attempt.settings |= self._engine.details | self._settings

    def _encode(self, batch: Sequence[Prepared]) -> list[Encoded]:
        """One call of the model, unless a sample's own images are over the budget."""
        pictures = [picture for sample in batch for picture in sample.pictures]
        parts = fill(pictures, lambda picture: (picture.tokens,), (self._engine.token_budget,))
        return [self._engine.encode_pixels([each.pixels for each in part]) for part in parts]

    def _write(
        self, batch: Sequence[Prepared], encoded: list[Encoded], tar: ShardWriter, attempt: Attempt
    ) -> None:
        for part in encoded:
            attempt.add_seconds("device", part.seconds)
            _count(attempt, widened=part.widened, splits=part.splits)
        grids = (ids for part in encoded for ids in part.ids)
        for sample in batch:
            fields = {}
            for picture in sample.pictures:
                ids = next(grids)
                fields[picture.name + ".npy"] = npy_bytes(np.asarray(ids, self._id_type))
                fields[picture.name + ".json"] = picture.description
                attempt.histograms["grids"]["{}x{}".format(*ids.shape)] += 1
            fields |= sample.fields
            tar.add(sample.key, fields)
            attempt.histograms["fields"][",".join(sorted(map(str.lower, fields)))] += 1
            _count(
                attempt,
                written=1,
                images=len(sample.pictures),
                tokens=sample.tokens,
                several_pages=sample.several_pages,
            )

    def _judge(self, attempt: Attempt) -> None:
        skipped = attempt.counts["skipped"]
        total = skipped + attempt.counts["written"] + attempt.counts["filtered"]
        if skipped < total and skipped / total <= self._job.max_skipped:
            return
        first = max(attempt.skipped, key=lambda row: attempt.counts["skipped:" + row["reason"]])
        share = f", over --max-skipped {self._job.max_skipped:g}" if skipped < total else ""
        raise ShardError(
            "too_many_skipped",
            f"{skipped:,} of {total:,} samples are unreadable{share}; "
            f"for example {first['key']}: {first['detail']} ({first['reason']})",
        )


def _load(sample: Prepared) -> tuple[int, int]:
    return sample.tokens, sample.size


def _keep(results: Iterable[Prepared | LeftOut], attempt: Attempt) -> Iterator[Prepared]:
    for result in results:
        if isinstance(result, Prepared):
            yield result
        elif isinstance(result.cause, SampleError):
            attempt.skip(result.key, result.cause)
        else:
            attempt.filter(result.key, result.cause)


def _count(attempt: Attempt, **amounts: int) -> None:
    attempt.counts.update({name: amount for name, amount in amounts.items() if amount})


def _note_cut(attempt: Attempt, detail: str) -> None:
    attempt.counts["cut_short"] = 1
    log.warning("%s: %s, which are kept.", attempt.shard.name, detail)
