"""Turns one shard of tokens into one shard of sequences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date

from pipeline.derive.pack.chat import Chat
from pipeline.derive.pack.document import Document
from pipeline.derive.pack.layout import Layout, parse_layout
from pipeline.derive.pack.padding import PaddingForecast
from pipeline.derive.pack.sequences import LaidOutSample, group_samples, join_samples
from pipeline.derive.pack.tokenizer import TokenizerFiles
from pipeline.derive.pack.vocabulary import Vocabulary
from pipeline.errors import SampleError
from pipeline.execution.attempt import Attempt
from pipeline.job.derive import PackOptions
from pipeline.output.codec import grid_names, pick_view
from pipeline.output.runs import library_versions
from pipeline.output.spool import Spool
from pipeline.shards.sample import Sample


class Packer:
    def __init__(
        self,
        options: PackOptions,
        view: str,
        views: Sequence[str],
        tokenizer: TokenizerFiles,
        today: date | None,
    ) -> None:
        """`views` are the source's, and `today` is the date for the chat template."""
        self._options, self._view, self._views, self._tokenizer = options, view, views, tokenizer
        self._settings = library_versions("tokenizers")
        self._arrangement: Layout | Chat | Document
        if options.chat:
            self._arrangement = Chat(options.chat, tokenizer, options.length, today)
        elif options.interleave:
            texts, images = options.interleave
            self._arrangement = Document(texts, images, Vocabulary(tokenizer))
        else:
            parts = parse_layout(options.layout)
            self._arrangement = Layout(parts, Vocabulary(tokenizer), options.length)

    def warn_of_near_misses(self) -> None:
        arrangement = self._arrangement
        if isinstance(arrangement, Chat):
            arrangement.vocabulary.warn_of_near_misses(arrangement.markup, "The chat template")
        elif isinstance(arrangement, Layout):
            markup = " ".join(part.text for part in arrangement.parts if part.literal)
            arrangement.vocabulary.warn_of_near_misses(markup, "--layout")

    def convert(self, samples: Iterator[Sample], attempt: Attempt, spool: Spool) -> None:
        stats, length, laid_out = attempt.stats, self._options.length, []
        is_llada = self._tokenizer.family is None
        forecast = PaddingForecast(length, self._view, self._views, is_llada)
        for sample in samples:
            try:
                laid_out.append(each := self.lay_out(attempt.shard.name, sample))
            except SampleError as error:
                stats.skip(sample.key, error)
            else:
                forecast.add(sample.fields, each)
                grids = set(grid_names(pick_view(sample.fields, self._view)))
                unused = grids - {span.grid for span in each.spans}
                stats.count(unused_images=len(unused), split_documents=int(each.length > length))
            attempt.liveness.beat()
        stats.counts.update(tokens=0, sequences=0, padding=0)
        stats.count(**forecast.counts(laid_out))
        pad_id, masked = self._tokenizer.pad_token_id, self._options.has_loss_mask
        with attempt.timed("write"), spool.create_tar() as tar:
            for number, group in enumerate(group_samples(laid_out, length)):
                sequence = join_samples(group, length, pad_id, masked)
                tar.add(f"{number:06d}", sequence.encode())
                stats.counts.update(sequence.counts)
                attempt.liveness.beat()
        stats.settings.update(self._settings)

    def lay_out(self, shard: str, sample: Sample) -> LaidOutSample:
        if sample.problem:
            raise sample.problem
        spans = self._arrangement.spans(pick_view(sample.fields, self._view))
        laid_out = LaidOutSample(shard, sample.key, spans)
        what, longest = "the sample", laid_out.length
        if self._options.interleave:
            what, longest = "an image", max((len(s.ids) for s in spans if s.grid), default=0)
        if longest > self._options.length:
            detail = f"{what} has {longest:,} tokens, and --length is {self._options.length}"
            raise SampleError("too_long", detail)
        if not laid_out.length:
            raise SampleError("no_tokens", "every part of the sample is empty")
        return laid_out
