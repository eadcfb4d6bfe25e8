"""A packed sequence as text, with each image's ids abbreviated."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from pipeline.derive.pack.tokenizer import DEFINITION, load_definition, read_text_tokenizer
from pipeline.errors import ShardtokError, UsageError
from pipeline.output.codec import PackedSequence
from pipeline.output.manifest import Manifest
from pipeline.output.packed import PackedVocabulary
from pipeline.output.reader import open_shard
from pipeline.output.state import OutputState
from pipeline.storage.folders import open_folder
from pipeline.tools.show.search import sequence_number, shard_of_sequence, split_key

LEAST_ROWS = 3
"""Fewer runs of image ids with equal text after them are written out one by one."""


@dataclass(frozen=True)
class TextRun:
    text: str
    loss: bool | None
    """None in a pack without a loss mask."""


@dataclass(frozen=True)
class SampleText:
    """One sample's stretch of a sequence."""

    shard: str
    key: str
    start: int
    length: int
    spans: Sequence[TextRun]


@dataclass(frozen=True)
class ShownSequence:
    shard: str
    key: str
    length: int
    padding: int
    loss_tokens: int | None
    samples: Sequence[SampleText]


@dataclass(frozen=True)
class Detokenizer:
    codes: np.ndarray
    """The ids that stand for image codes."""
    tokenizer: Any = None
    problem: str | None = None
    """Why there is no tokenizer. Text is then shown as ids."""

    def show(self, shard: str, key: str, sequence: PackedSequence) -> ShownSequence:
        ids, mask, segments = sequence.input_ids, sequence.loss_mask, []
        for source in sequence.sources:
            start, length = source["start"], source["length"]
            stretch = slice(start, start + length)
            if mask is None:
                spans = [TextRun(self.text(ids[stretch]), None)]
            else:
                spans = [
                    TextRun(self.text(run), on) for on, run in _runs(ids[stretch], mask[stretch])
                ]
            segments.append(SampleText(source["shard"], source["key"], start, length, spans))
        padding = len(ids) - sum(segment.length for segment in segments)
        loss_tokens = None if mask is None else int(mask.sum())
        return ShownSequence(shard, key, len(ids), padding, loss_tokens, segments)

    def text(self, ids: np.ndarray) -> str:
        """Some models end each row of an image with a mark, and such rows are written once."""
        pieces = [[0, ""]]  # a count of image ids, and the text that follows them
        for is_image, run in _runs(ids, np.isin(ids, self.codes)):
            if is_image:
                pieces.append([len(run), ""])
            else:
                pieces[-1][1] = self._decode(run.tolist())
        text = ""
        for (count, after), alike in groupby(pieces):
            if (rows := len([*alike])) >= LEAST_ROWS:
                text += f"[{rows} × {count} image tokens, each row followed by {after}]"
            else:
                text += rows * f"{f'[{count} image tokens]' if count else ''}{after}"
        return text

    def _decode(self, ids: list[int]) -> str:
        def is_known(token: int) -> bool:
            return bool(self.tokenizer) and self.tokenizer.id_to_token(token) is not None

        return "".join(
            self.tokenizer.decode([*run], skip_special_tokens=False)
            if known
            else "".join(f"<{token}>" for token in run)
            for known, run in groupby(ids, is_known)
        )


def load_detokenizer(manifest: Manifest, text_tokenizer: str | None = None) -> Detokenizer:
    """A tokenizer that the user names must load. The one on record may have moved."""
    vocabulary = PackedVocabulary.of(manifest)
    offset, count = vocabulary.image_token_offset, manifest.codebook_size or 0
    codes = np.arange(0) if offset is None else offset + np.arange(count)
    if not (name := text_tokenizer or vocabulary.text_tokenizer):
        return Detokenizer(codes, problem="the pack does not record where its text tokenizer lies")
    try:
        definition = open_folder(name.removesuffix(DEFINITION) or ".", [DEFINITION]).read(
            DEFINITION
        )
        if hashlib.sha256(definition).hexdigest() != manifest.recipe["text_tokenizer"]:
            raise UsageError("This tokenizer.json is not the one that the pack was written with.")
        tokenizer = load_definition(name, definition)
    except ShardtokError as error:
        if text_tokenizer:
            raise UsageError(f"bad --text-tokenizer: {error}") from None
        return Detokenizer(codes, problem=f"{name} cannot be used: {str(error).rstrip('.')}")
    if offset is None:
        # Only a preset says how codes are named. Under another template they are written out.
        with suppress(UsageError):
            template = manifest.recipe["image_template"]
            codes = read_text_tokenizer(name, count, image_template=template).code_ids
    return Detokenizer(codes, tokenizer)


def find_sequence(
    state: OutputState, key: str, shard: str | None, detokenizer: Detokenizer
) -> ShownSequence:
    """`key` is a sequence's, or else that of a sample in it."""
    key, shard = split_key(state, key, shard)
    shard = shard or shard_of_sequence(state, key)
    number = sequence_number(key)
    is_number = number is not None and number < state.ledger.done[shard].counts.get("sequences", 0)
    with open_shard(state, shard) as reader, reader.checked() as samples:
        for place, sample in enumerate(samples):
            sequence = PackedSequence.decode(sample.fields)
            if place == number if is_number else any(s["key"] == key for s in sequence.sources):
                return detokenizer.show(shard, sample.key, sequence)
    raise UsageError(
        f"{shard} of {state.output} has neither a sequence nor a sample {key}. "
        "Check the key, or name another shard with --shard."
    )


def _runs(ids: np.ndarray, flags: np.ndarray) -> Iterator[tuple[bool, np.ndarray]]:
    starts = [0, *np.flatnonzero(flags[1:] != flags[:-1]) + 1] if len(ids) else []
    return zip(flags[starts].tolist(), np.split(ids, starts[1:]), strict=False)
