"""The worker of `shardtok run`: it holds the encoder, and turns one shard into another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from pipeline.errors import UsageError
from pipeline.execution.attempt import Attempt
from pipeline.execution.probes import refusal
from pipeline.execution.stats import ShardStats
from pipeline.filters.removals import Removals
from pipeline.filters.selection import Selection
from pipeline.images.resize import resize_in_use
from pipeline.job.options import Job
from pipeline.model.spec import EncodedBatch, EncoderSpec, ImageEncoder, LoadOptions
from pipeline.output.codec import encode_grid, grid_kind
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest
from pipeline.output.probe import Probe, StoredProbe
from pipeline.output.runs import library_versions
from pipeline.output.spool import Spool
from pipeline.resources import Resources
from pipeline.shards.checksum import ChecksumStream
from pipeline.shards.sample import InputFile
from pipeline.shards.write import ShardWriter
from pipeline.tokenize.batching import DeviceQueue, batch_within, encode_by_shape
from pipeline.tokenize.decoding import Decoders
from pipeline.tokenize.donors import LIMITS, Donor
from pipeline.tokenize.fates import Fates
from pipeline.tokenize.prepared import Prepared
from pipeline.tokenize.preprocess import Preprocessor
from pipeline.tokenize.probe import encode_probe
from pipeline.tokenize.reading import read_shard
from pipeline.tokenize.reuse import EarlierWork
from pipeline.tokenize.standby import StandbyEncoder

if TYPE_CHECKING:
    from pipeline.clip.source import ClipSource

LEAST_WINDOW_BYTES = 32 << 20
MOST_BATCH_BYTES = 256 << 20
"""Large copied fields end a batch before its tokens do."""


@dataclass(frozen=True)
class WorkerConfig:
    """What the driver has settled for every worker."""

    job: Job
    spec: EncoderSpec
    clip: ClipSource | None
    output: Output
    manifest: Manifest
    selection: Selection
    donors: Sequence[Donor] = ()
    standby: bool = False
    """Every id is expected to be reused, so the encoder is loaded only if one is not."""
    probe: StoredProbe | None = None
    """The output's, with which an encoder that is loaded so late must agree."""


@contextmanager
def open_worker(config: WorkerConfig, resources: Resources) -> Iterator[TokenizeWorker]:
    job, digest = config.job, config.manifest.models["model"]["digest"]
    options = LoadOptions(job.precision, job.token_budget, job.compile, digest, job.fused)

    @contextmanager
    def load() -> Iterator[ImageEncoder]:
        with config.spec.load(resources, options) as encoder:
            if config.probe:
                own, stored = encode_probe(encoder, config.spec, job.views), config.probe.probe
                if own.name == stored.name and not own.agrees_with(stored):
                    raise UsageError(f"the encoder cannot be used, as {refusal(own, stored)}")
            yield encoder

    with ExitStack() as stack:
        standby = StandbyEncoder(load, job.token_budget, stack) if config.standby else None
        encoder = standby or stack.enter_context(load())
        yield stack.enter_context(TokenizeWorker(config, encoder, resources.cores))


class TokenizeWorker:
    def __init__(self, config: WorkerConfig, encoder: ImageEncoder, cores: int) -> None:
        job, spec, clip = config.job, config.spec, config.clip
        self._config, self._job, self._spec, self._encoder = config, job, spec, encoder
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
                config.selection,
                Removals.read(config.output),
            ),
            job.decode_threads or cores,
            max(LEAST_WINDOW_BYTES, 2 * encoder.token_budget * 3 * spec.patch_size**2),
        )
        self._settings = {
            "threads": cores,
            "decode_threads": self._decoders.threads,
            "resize": resize_in_use(),
            **job.model_dump(include={"max_skipped", *LIMITS}),
            **library_versions("shardtok", "torch", "pillow"),
            **(self._scorer.details if self._scorer else {}),
        }

    def __enter__(self) -> TokenizeWorker:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Ends the threads. A run that is stopped does not wait for a batch or a hung decode."""
        self._decoders.close(wait=not error)
        if self._scorer:
            self._scorer.close(wait=not error)
        self._device.close(wait=not error)

    def process(self, attempt: Attempt, file: InputFile, spool: Spool) -> None:
        stats, fates = attempt.stats, Fates(attempt.stats)
        with ExitStack() as stack:
            earlier = stack.enter_context(self._earlier_work(attempt, file))
            samples = read_shard(self._job, file, attempt)
            results = self._decoders.map_ahead(samples, attempt, earlier or None)
            prepared = fates.record(stack.enter_context(closing(results)))
            if self._scorer:
                prepared = self._scorer.score(prepared, attempt)
                prepared = fates.above(self._job.min_clip_score, prepared)
            tar = stack.enter_context(spool.create_tar())
            for batch, encoded in self._encode_all(prepared, attempt):
                with attempt.timed("write"):
                    self._write(batch, encoded, tar, fates, stats)
        fates.check_skipped_share(self._job.max_skipped)
        with attempt.timed("write"):
            spool.table = fates.table.encode(spool.shard)
        # A shard whose ids were all reused keeps the record of the device that made them.
        is_reused = stats.counts["reused"] and not stats.counts["images"]
        device = earlier.settings if is_reused else self._encoder.details
        stats.settings |= {**device, **self._settings}

    def probe(self) -> Probe | None:
        if self._config.standby:
            return None
        return encode_probe(self._encoder, self._spec, self._job.views)

    @contextmanager
    def _earlier_work(self, attempt: Attempt, file: InputFile) -> Iterator[EarlierWork]:
        def input_sha256(size: int) -> str | None:
            checksum = cast(ChecksumStream, file.stream).sha256() if size == file.size else None
            file.stream.seek(0)
            return checksum

        with closing(EarlierWork(self._config.manifest.recipe, self._job.allow_truncated)) as work:
            for donor in self._config.donors:
                with attempt.timed("storage"):
                    if shard := donor.open(attempt.shard.name):
                        work.add(shard, input_sha256, attempt.liveness.beat)
            yield work

    def _encode_all(
        self, samples: Iterable[Prepared], attempt: Attempt
    ) -> Iterator[tuple[list[Prepared], list[EncodedBatch]]]:
        if self._spec.mixes_shapes:
            return self._device.map(self._encode, self._batch_by_tokens(samples), attempt.liveness)
        return encode_by_shape(samples, self._encoder, self._device, attempt.liveness)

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
        fates: Fates,
        stats: ShardStats,
    ) -> None:
        for part in encoded:
            stats.add_seconds("device", part.seconds)
            stats.count(widened=part.widened, splits=part.splits)
        grids = (ids for part in encoded for ids in part.ids)
        for sample in batch:
            fields, shapes = dict(sample.fields), []
            for image in sample.images:
                ids = next(grids)
                fields |= encode_grid(
                    image.grid_name, ids, image.geometry, self._spec.codebook_size
                )
                shapes.append(ids.shape)
            tar.add(sample.key, fields)
            fates.written(sample, fields, shapes)
