"""`show --png`: each image of a sample beside its tokens and its reconstruction."""

from __future__ import annotations

import io
import logging
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

from pipeline.errors import SampleError, UsageError
from pipeline.output.state import OutputState
from pipeline.storage import Storage
from pipeline.tools.pictures import load_decoder, read_originals
from pipeline.tools.show.sample import ShownSample
from pipeline.tools.token_map import grid_map

LEAST_SIDE, MOST_SIDE = 256, 1024
MOST_ROWS = 16
_MARGIN, _LINE = 16, 26

Row = Mapping[str, Image.Image]
"""Pictures of one shape, by their titles."""

log = logging.getLogger(__name__)


def draw_sample(
    state: OutputState, sample: ShownSample, inputs: Storage, model: str | None
) -> bytes:
    if sample.status == "removed":
        raise UsageError(f"The sample {sample.key} was removed, so --png has nothing to draw.")
    if sample.grids:
        rows = _encoded(state, sample, inputs, model)
    else:
        rows = _left_out(state, sample, inputs)
    if len(sample.grids) > MOST_ROWS:
        log.warning("Only the first %d of %d grids are drawn.", MOST_ROWS, len(sample.grids))
    file = io.BytesIO()
    _arrange(rows).save(file, "PNG")
    return file.getvalue()


def _encoded(
    state: OutputState, sample: ShownSample, inputs: Storage, model: str | None
) -> list[Row]:
    is_kept = all(grid.source in sample.fields for grid in sample.grids)
    originals = read_originals(state, sample.shard, [] if is_kept else [sample.key], inputs)
    if originals.problem:
        log.warning("The image is not drawn, as its input cannot be read: %s.", originals.problem)
    decode, warnings = load_decoder(state, model)
    for warning in warnings:
        log.warning("%s", warning)
    rows: list[Row] = []
    for grid in sample.grids[:MOST_ROWS]:
        size = "{} x {}".format(*grid.ids.shape[-2:])
        pictures = {
            f"{grid.source}, {grid.view}": originals.as_encoded(sample.key, sample.fields, grid),
            "reconstruction": Image.fromarray(decode(grid.ids)) if decode else None,
            f"{grid.name}, {size}": grid_map(grid.ids),
        }
        rows.append({title: picture for title, picture in pictures.items() if picture})
    return rows


def _left_out(state: OutputState, sample: ShownSample, inputs: Storage) -> list[Row]:
    originals = read_originals(state, sample.shard, [sample.key], inputs)
    problem, rows = originals.problem or "it has no image", list[Row]()
    for row in sample.rows[:MOST_ROWS]:
        try:
            if image := originals.whole(sample.key, row):
                rows.append({f"{row.field or 'image'}, {sample.status}": image})
        except SampleError as error:
            problem = error.detail
    if not rows:
        raise UsageError(f"--png cannot draw the sample {sample.key}: {problem}.")
    return rows


def _arrange(rows: Sequence[Row]) -> Image.Image:
    """An image keeps its pixels unless it is very small or large, so that they can be compared."""
    sizes = [_fitted(next(iter(row.values()))) for row in rows]
    pitches = [max(width, LEAST_SIDE) + _MARGIN for width, _ in sizes]
    across = max(pitch * len(row) for pitch, row in zip(pitches, rows, strict=True))
    down = sum(_LINE + height + _MARGIN for _, height in sizes)
    sheet = Image.new("RGB", (_MARGIN + across, _MARGIN + down), "white")
    pen, font, y = ImageDraw.Draw(sheet), ImageFont.load_default(16), _MARGIN
    for row, size, pitch in zip(rows, sizes, pitches, strict=True):
        for place, (title, picture) in enumerate(row.items()):
            x = _MARGIN + place * pitch
            pen.text((x, y), ascii(title)[1:-1], "#222222", font)
            is_shrunk = picture.width > size[0]
            how = Image.Resampling.BICUBIC if is_shrunk else Image.Resampling.NEAREST
            sheet.paste(picture.resize(size, how), (x, y + _LINE))
        y += _LINE + size[1] + _MARGIN
    return sheet


def _fitted(picture: Image.Image) -> tuple[int, int]:
    scale = min(max(LEAST_SIDE, *picture.size), MOST_SIDE) / max(picture.size)
    return max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
