"""Images as the encoder saw them, beside their token maps and captions."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

from PIL import Image

from pipeline.errors import SampleError, ShardtokError
from pipeline.output.codec import StoredGrid
from pipeline.output.state import OutputState
from pipeline.shards.fields import find_caption, look_up
from pipeline.shards.sample import Sample
from pipeline.storage import Storage
from pipeline.threads import in_parallel
from pipeline.tools.originals import find_originals, pixels_of
from pipeline.tools.report.sampling import Beginning
from pipeline.tools.token_map import token_map

CARDS = 12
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
    rows: int
    columns: int
    tokens: str
    image: str | None
    """Like `tokens`, a data URL. None if the input cannot be read."""


def make_gallery(
    state: OutputState, beginnings: Sequence[Beginning], inputs: Storage
) -> tuple[list[Card], str | None]:
    """Also says why images are lacking, if some are."""
    inputs = replace(inputs, patience=PATIENCE_SECONDS)
    patch_size = state.manifest.recipe["model_config"]["patch_size"]
    causes = []

    def cards_of(beginning: Beginning) -> list[Card]:
        shard, images = beginning.shard, {}
        grids = {sample.key: grid for sample, grid in beginning.first}
        # With --keep-images the output has them itself.
        originals = [sample for sample, grid in beginning.first if grid.source in sample.fields]
        try:
            for sample in originals or find_originals(
                state, shard, grids, inputs, MOST_INPUT_BYTES
            ):
                if data := sample.fields.get(grids[sample.key].source):
                    images[sample.key] = _thumbnail(data, grids[sample.key], patch_size)
        except ShardtokError as error:
            causes.append(str(error).rstrip("."))
        return [_card(shard, s, grid, images.get(s.key)) for s, grid in beginning.first]

    showing = [beginning for beginning in beginnings if beginning.first]
    cards = [card for cards in in_parallel(cards_of, showing) for card in cards][:CARDS]
    if all(card.image for card in cards):
        return cards, None
    return cards, min(causes, default="they lie too far into their inputs")


def _card(shard: str, sample: Sample, grid: StoredGrid, image: str | None) -> Card:
    score = look_up(sample.fields, "clip.json.score")
    rows, columns = grid.ids.shape
    return Card(
        shard=shard,
        key=_shorten(sample.key),
        caption=_shorten(_caption(sample)),
        score=score if isinstance(score, float) else None,
        rows=rows,
        columns=columns,
        tokens=_data_url(token_map(grid.ids), "png"),
        image=image,
    )


def _caption(sample: Sample) -> str:
    """One that is not Unicode is shown with its bad bytes spelled out."""
    try:
        return find_caption(sample.fields) or ""
    except SampleError as error:
        value = look_up(sample.fields, error.field or "")
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _shorten(text: str) -> str:
    return text if len(text) <= CAPTION_LENGTH else text[:CAPTION_LENGTH] + "…"


def _thumbnail(data: bytes, grid: StoredGrid, patch_size: int) -> str:
    image = Image.fromarray(pixels_of(grid, data, patch_size))
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return _data_url(image, "jpeg")


def _data_url(image: Image.Image, format: str) -> str:
    file = io.BytesIO()
    image.save(file, format, quality=82)
    return f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"
