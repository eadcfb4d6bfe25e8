"""The worker of `shardtok run`: it holds the encoder, and turns one shard into another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from pipeline.errors import SampleError, ShardError
from pipeline.execution.attempt import Attempt
from pipeline.execution.stats import ShardStats
from pipeline.images.resize import resize_in_use
from pipeline.job.options import Job
from pipeline.model.spec import EncodedBatch, EncoderSpec, ImageEncoder, LoadOptions
from pipeline.output.codec import encode_grid, grid_kind
from pipeline.output.probe import Probe
from pipeline.output.runs import library_versions
from pipeline.output.spool import Spool
from pipeline.resources import Resources
from pipeline.shards.sample import InputFile
from pipeline.shards.write import ShardWriter
from pipeline.tokenize.batching import DeviceQueue, batch_within, encode_by_shape
from pipeline.tokenize.counting import count_dropped, count_fields, count_missing_codec
from pipeline.tokenize.decoding import Decoders
from pipeline.tokenize.preprocess import LeftOut, Prepared, Preprocessor
from pipeline.tokenize.probe import encode_probe
from pipeline.tokenize.reading import read_shard

if TYPE_CHECKING:
    from pipeline.clip.source import ClipSource

LEAST_WINDOW_BYTES = 32 << 20
MOST_BATCH_BYTES = 256 << 20
"""Large copied fields end a batch before its tokens do."""
_LIMITS = {"max_skipped", "allow_truncated", "max_member_mb", "max_megapixels", "aspect_limit"}


@contextmanager
def open_worker(
    job: Job, spec: EncoderSpec, digest: str, clip: ClipSource | None, resources: Resources
) -> Iterator[TokenizeWorker]:
    options = LoadOptions(job.precision, job.token_budget, job.compile, digest, job.fused)
    with spec.load(resources, options) as encoder:
        yield TokenizeWorker(job, spec, encoder, clip, resources.cores)


class TokenizeWorker:
    def __init__(
        self,
        job: Job,
        spec: EncoderSpec,
        encoder: ImageEncoder,
        clip: ClipSource | None,
        cores: int,
    ) -> None:
        self._job, self._spec, self._encoder = job, spec, encoder
        # On a GPU, a second thread copies the next batch while this one runs.
        self._device = DeviceQueue(threads=2 if encoder.device.type == "cuda" else 1)
        self._scorer = None
        if clip:
            from pipeline.tokenize.scoring import Scorer

            self._scorer = Scorer(job, clip, encoder, self._device, cores)
        self._decoders = Decoders(
            Preprocessor(
                job,
                spec.patch_size,
                self._scorer.preprocess if self._scorer else None,
                grid_kind(spec.codebook_size),
            ),
            job.decode_threads or cores,
            max(LEAST_WINDOW_BYTES, 2 * encoder.token_budget * 3 * spec.patch_size**2),
        )
        self._settings = {
            "threads": cores,
            "decode_threads": self._decoders.threads,
            "resize": resize_in_use(),
            **job.model_dump(include=_LIMITS),
            **library_versions("shardtok", "torch", "pillow"),
            **(self._scorer.details if self._scorer else {}),
        }

    def process(self, attempt: Attempt, file: InputFile, spool: Spool) -> None:
        samples = read_shard(self._job, file, attempt)
        with (
            closing(self._decoders.map_ahead(samples, attempt)) as results,
            spool.create_tar() as tar,
        ):
            prepared = _record_left_out(results, attempt.stats)
            if self._scorer:
                prepared = self._scorer.score_and_filter(prepared, attempt)
            if self._spec.mixes_shapes:
                batches = self._batch_by_tokens(prepared)
                done = self._device.map(self._encode, batches, attempt.liveness)
            else:
                done = encode_by_shape(prepared, self._encoder, self._device, attempt.liveness)
            for batch, encoded in done:
                with attempt.timed("write"):
                    self._write(batch, encoded, tar, attempt.stats)
        _check_skipped_share(attempt.stats, self._job.max_skipped)
        attempt.stats.settings |= {**self._encoder.details, **self._settings}

    def probe(self) -> Probe:
        return encode_probe(self._encoder, self._spec, self._job.views)

    def _batch_by_tokens(self, samples: Iterable[Prepared]) -> Iterator[list[Prepared]]:
        limits = self._encoder.token_budget, MOST_BATCH_BYTES
        return batch_within(samples, lambda sample: (sample.tokens, sample.size), limits)

    def _encode(self, batch: Sequence[Prepared]) -> list[EncodedBatch]:
        """One call of the encoder, unless a single sample's images are over the budget."""
        images = [image for sample in batch for image in sample.images]
        parts = batch_within(images, lambda image: (image.tokens,), (self._encoder.token_budget,))
        return [self._encoder.encode_pixels([image.pixels for image in part]) for part in parts]

    def _write(
        self,
        batch: Sequence[Prepared],
        encoded: Sequence[EncodedBatch],
        tar: ShardWriter,
        stats: ShardStats,
    ) -> None:
        for part in encoded:
            stats.add_seconds("device", part.seconds)
            stats.count(widened=part.widened, splits=part.splits)
        grids = (ids for part in encoded for ids in part.ids)
        for sample in batch:
            fields: dict[str, bytes] = {}
            for image in sample.images:
                ids = next(grids)
                fields |= encode_grid(
                    image.grid_name, ids, image.geometry, self._spec.codebook_size
                )
                stats.histograms["grids"]["{}x{}".format(*ids.shape[-2:])] += 1
            fields |= sample.fields
            tar.add(sample.key, fields)
            count_fields(stats, sample.key, fields)
            count_dropped(stats, sample.dropped)
            stats.count(written=1, images=len(sample.images), tokens=sample.tokens)
            stats.count(several_pages=sample.several_pages, text_only=int(not sample.images))


def _record_left_out(
    results: Iterable[Prepared | LeftOut], stats: ShardStats
) -> Iterator[Prepared]:
    """Yields the others."""
    for result in results:
        if isinstance(result, Prepared):
            yield result
        elif isinstance(result.cause, SampleError):
            stats.skip(result.key, result.cause)
            count_missing_codec(stats, result.cause)
        else:
            stats.filter(result.key, result.cause)


def _check_skipped_share(stats: ShardStats, max_skipped: float) -> None:
    skipped, total = stats.counts["skipped"], stats.samples_done
    if not total or (skipped < total and skipped / total <= max_skipped):
        return
    example = max(stats.skipped, key=lambda row: stats.counts["skipped:" + row["reason"]])
    share = f", over --max-skipped {max_skipped:g}" if skipped < total else ""
    raise ShardError(
        "too_many_skipped",
        f"{skipped:,} of {total:,} samples are unreadable{share}; "
        f"for example {example['key']}: {example['detail']} ({example['reason']})",
    )
