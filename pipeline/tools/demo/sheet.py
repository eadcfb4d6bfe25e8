"""One picture of photographs, each beside the map of its ids."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from pipeline.tools.token_map import token_map

_COLUMNS, _SIDE, _GAP, _MARGIN, _LINE = 3, 256, 4, 24, 26
_INK = "#222222"


@dataclass(frozen=True)
class Panel:
    caption: str
    pixels: np.ndarray  # As the encoder saw them.
    ids: np.ndarray


def draw_sheet(panels: Sequence[Panel], palette: np.ndarray, heading: str) -> Image.Image:
    font = ImageFont.load_default(16)
    across, down = 2 * _SIDE + _GAP + _MARGIN, _SIDE + _LINE + _MARGIN
    top = 2 * _MARGIN + _LINE * len(heading.splitlines())
    size = _MARGIN + _COLUMNS * across, top + math.ceil(len(panels) / _COLUMNS) * down
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((_MARGIN, _MARGIN), heading, _INK, font, spacing=10)
    for index, panel in enumerate(panels):
        row, column = divmod(index, _COLUMNS)
        x, y = _MARGIN + column * across, top + row * down
        rows, columns = panel.ids.shape
        pen.text((x, y), f"{panel.caption} ({rows} x {columns} ids)", _INK, font)
        photograph = ImageOps.contain(Image.fromarray(panel.pixels), (_SIDE, _SIDE))
        ids = token_map(panel.ids, 1, palette).resize(photograph.size, Image.Resampling.NEAREST)
        sheet.paste(photograph, (x, y + _LINE))
        sheet.paste(ids, (x + photograph.width + _GAP, y + _LINE))
    return sheet
