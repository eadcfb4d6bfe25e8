"""Images beside their token maps and captions, and those that the CLIP threshold only just cut."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from PIL import Image

from pipeline.errors import SampleError
from pipeline.output.codec import StoredGrid
from pipeline.output.state import OutputState
from pipeline.output.table import SampleRow, read_rows
from pipeline.shards.fields import find_caption, look_up
from pipeline.shards.sample import Sample
from pipeline.storage import Storage
from pipeline.threads import in_parallel
from pipeline.tools.pictures import Decoder, Originals, read_originals
from pipeline.tools.report.sampling import Beginning, draw
from pipeline.tools.token_map import grid_map

CARDS = 12
DECODED_CARDS = 6
"""Fewer, because a decoder takes seconds for each on a CPU."""
NEAR_MISSES = 8
THUMBNAIL_SIDE = 320
CAPTION_LENGTH = 240
MOST_INPUT_BYTES = 32 << 20
PATIENCE_SECONDS = 2.0


@dataclass(frozen=True)
class Card:
    shard: str
    key: str
    caption: str
    score: float | None
    image: str | None
    """Like `tokens`, a data URL. None if the input cannot be read."""
    tokens: str | None = None
    reconstruction: str | None = None
    shape: Sequence[int] = ()


@dataclass(frozen=True)
class Gallery:
    cards: Sequence[Card]
    problem: str | None
    """Why images are lacking, if some are."""

    @classmethod
    def of(cls, cards: Sequence[Card], originals: Sequence[Originals]) -> Gallery:
        causes = [each.problem for each in originals if each.problem]
        cause = min(causes, default="they lie too far into their inputs")
        return cls(cards, None if all(card.image for card in cards) else cause)


def written_gallery(
    state: OutputState, beginnings: Sequence[Beginning], inputs: Storage, decode: Decoder | None
) -> Gallery:
    def read(beginning: Beginning) -> Originals:
        keys = [sample.key for sample, grid in beginning.first if grid.source not in sample.fields]
        return _read(state, beginning.shard, keys, inputs)

    originals = list(in_parallel(read, beginnings))
    shown = [
        (beginning.shard, sample, grid, found)
        for beginning, found in zip(beginnings, originals, strict=True)
        for sample, grid in beginning.first
    ]
    cards = [_written_card(*each, decode) for each in shown[: DECODED_CARDS if decode else CARDS]]
    return Gallery.of(cards, originals)


def near_miss_gallery(state: OutputState, inputs: Storage) -> Gallery:
    """The best-scoring of the samples that --min-clip-score filtered, in a few shards."""
    done = state.ledger.done
    shards = draw((s for s in done if done[s].counts.get("filtered:clip_score")), NEAR_MISSES)
    parts = in_parallel(lambda shard: [(shard, row) for row in _cut_early(state, shard)], shards)
    cut = [each for part in parts for each in part]
    nearest = sorted(cut, key=lambda each: _score(each[1]), reverse=True)[:NEAR_MISSES]

    def read(shard: str) -> Originals:
        return _read(state, shard, [row.key for name, row in nearest if name == shard], inputs)

    originals = dict(zip(shards, in_parallel(read, shards), strict=True))
    cards = [_filtered_card(shard, row, originals[shard]) for shard, row in nearest]
    return Gallery.of(cards, [*originals.values()])


def _cut_early(state: OutputState, shard: str) -> Iterator[SampleRow]:
    """The best image of each filtered sample that lies in the part of the input that is read."""
    samples = [[*rows] for _, rows in groupby(read_rows(state, shard), lambda row: row.key)]
    share = 0.8 * MOST_INPUT_BYTES / max(1, state.ledger.done[shard].input_size)
    for rows in samples[: 1 + int(share * len(samples))]:
        if any(row.reason == "clip_score" for row in rows):
            yield max(rows, key=_score)


def _score(row: SampleRow) -> float:
    return -1 if row.clip_score is None else row.clip_score


def _read(state: OutputState, shard: str, keys: Sequence[str], inputs: Storage) -> Originals:
    impatient = replace(inputs, patience=PATIENCE_SECONDS)
    return read_originals(state, shard, keys, impatient, MOST_INPUT_BYTES)


def _written_card(
    shard: str, sample: Sample, grid: StoredGrid, originals: Originals, decode: Decoder | None
) -> Card:
    score = look_up(sample.fields, "clip.json.score")
    return Card(
        shard=shard,
        key=_shorten(sample.key),
        caption=_shorten(_caption(sample.fields)),
        score=score if isinstance(score, float) else None,
        image=_thumbnail(originals.as_encoded(sample.key, sample.fields, grid)),
        tokens=_data_url(grid_map(grid.ids), "png"),
        reconstruction=_thumbnail(Image.fromarray(decode(grid.ids))) if decode else None,
        shape=grid.ids.shape[-2:],
    )


def _filtered_card(shard: str, row: SampleRow, originals: Originals) -> Card:
    image, caption = None, _caption(originals.fields.get(row.key, {}))
    with suppress(SampleError):
        image = originals.whole(row.key, row)
    return Card(shard, _shorten(row.key), _shorten(caption), row.clip_score, _thumbnail(image))


def _caption(fields: Mapping[str, bytes]) -> str:
    """One that is not Unicode is shown with its bad bytes spelled out."""
    try:
        return find_caption(fields) or ""
    except SampleError as error:
        value = look_up(fields, error.field or "")
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _shorten(text: str) -> str:
    return text if len(text) <= CAPTION_LENGTH else text[:CAPTION_LENGTH] + "…"


def _thumbnail(image: Image.Image | None) -> str | None:
    if image is None:
        return None
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return _data_url(image, "jpeg")


def _data_url(image: Image.Image, format: str) -> str:
    file = io.BytesIO()
    image.save(file, format, quality=82)
    return f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"
