"""Turns one shard of tokens into one shard of sequences."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.derive.pack.layout import Part, lay_out
from pipeline.derive.pack.sequences import LaidOutSample, pack_sequences
from pipeline.derive.pack.vocabulary import TokenizerFiles, Vocabulary
from pipeline.errors import SampleError
from pipeline.execution.attempt import Attempt
from pipeline.output.codec import pick_view
from pipeline.output.runs import library_versions
from pipeline.output.spool import Spool
from pipeline.shards.sample import Sample


class Packer:
    def __init__(
        self, length: int, parts: tuple[Part, ...], view: str, tokenizer: TokenizerFiles
    ) -> None:
        self._length, self._parts, self._view = length, parts, view
        self._vocabulary, self._pad_id = Vocabulary(tokenizer), tokenizer.pad_token_id
        self.vocab_size = self._vocabulary.size
        self._settings = library_versions("tokenizers")

    def convert(self, samples: Iterator[Sample], attempt: Attempt, spool: Spool) -> None:
        stats, segments = attempt.stats, []
        for sample in samples:
            try:
                segments.append(self.segment(attempt.shard.name, sample))
            except SampleError as error:
                stats.skip(sample.key, error)
            attempt.liveness.beat()
        stats.counts.update(tokens=0, sequences=0, padding=0)
        with attempt.timed("write"), spool.create_tar() as tar:
            for number, sequence in enumerate(pack_sequences(segments, self._length, self._pad_id)):
                tar.add(f"{number:06d}", sequence.encode())
                stats.counts.update(sequence.counts)
                attempt.liveness.beat()
        stats.settings.update(self._settings)

    def segment(self, shard: str, sample: Sample) -> LaidOutSample:
        parts = lay_out(pick_view(sample.fields, self._view), self._parts, self._vocabulary)
        segment = LaidOutSample(shard, sample.key, parts)
        if segment.length > self._length:
            detail = f"the sample has {segment.length:,} tokens, and --length is {self._length}"
            raise SampleError("too_long", detail)
        if not segment.length:
            raise SampleError("no_tokens", "every part of the layout is empty")
        return segment
