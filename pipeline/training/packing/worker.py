"""Turns one shard of tokens into one shard of sequences."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.metadata import version

from pipeline.errors import SampleError
from pipeline.execution.attempt import Attempt
from pipeline.execution.task import Seat
from pipeline.shards.read import Sample
from pipeline.shards.write import ShardWriter
from pipeline.training.fields import pick_view
from pipeline.training.packing.layout import Part, lay_out
from pipeline.training.packing.sequences import Segment, pack_sequences
from pipeline.training.packing.vocabulary import TextTokenizer, Vocabulary
from pipeline.training.source import Checksums


@dataclass(frozen=True)
class Packing:
    length: int
    parts: tuple[Part, ...]
    view: str
    text_tokenizer: TextTokenizer
    checksums: Checksums

    def make_worker(self, seat: Seat) -> PackWorker:
        return PackWorker(self)


class PackWorker:
    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        self._vocabulary = Vocabulary(packing.text_tokenizer)
        self._settings = {"tokenizers": version("tokenizers")}

    def process(self, attempt: Attempt) -> None:
        segments = []
        with self._packing.checksums.read(attempt) as samples:
            for sample in samples:
                try:
                    segments.append(self.segment(attempt.shard.name, sample))
                except SampleError as error:
                    attempt.skip(sample.key, error)
                attempt.beat()
        sequences = self._write(attempt, segments) if segments else 0
        tokens = sum(segment.length for segment in segments)
        attempt.counts.update(
            written=len(segments),
            tokens=tokens,
            sequences=sequences,
            padding=sequences * self._packing.length - tokens,
        )
        attempt.settings.update(self._settings)

    def segment(self, shard: str, sample: Sample) -> Segment:
        packing = self._packing
        parts = lay_out(pick_view(sample.fields, packing.view), packing.parts, self._vocabulary)
        segment = Segment(shard, sample.key, parts)
        if segment.length > packing.length:
            detail = f"the sample has {segment.length:,} tokens, and --length is {packing.length}"
            raise SampleError("too_long", detail)
        if not segment.length:
            raise SampleError("no_tokens", "every part of the layout is empty")
        return segment

    def _write(self, attempt: Attempt, segments: list[Segment]) -> int:
        length, pad_id = self._packing.length, self._packing.text_tokenizer.pad_token_id
        count = 0
        with (
            attempt.timed("write"),
            attempt.spool.create(attempt.shard.name) as file,
            ShardWriter(file) as writer,
        ):
            for members in pack_sequences(segments, length, pad_id):
                writer.add(f"{count:06d}", members)
                attempt.beat()
                count += 1
        return count
