"""Views: the rules that size an image for the encoder.

The arithmetic follows the reference operation by operation, because its rounding decides sizes:
800×800 under `native:448` is 416×416.
"""

from __future__ import annotations

import bisect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from pipeline.errors import SampleError, UsageError

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image

Size = tuple[int, int]

DEFAULT_SIDES = {
    "native": 800,
    "bucket": 512,
    "crop": 512,
    "square": 256,
    "adm": 256,
    "lanczos": 512,
    "exact": None,
}
DEFAULT_RANGES = {"area": (512, 1024), "glm": (512, 2048)}
"""These rules stretch the whole image to multiples of the patch, as other models' processors do."""
FLIP = "+flip"
SIDE_STEP = 32
MAX_SIDE = 8192
MIN_NATIVE_AREA = 128 * 128
MAX_BUCKET_ASPECT = 4


@dataclass(frozen=True)
class Geometry:
    """Sizes are (width, height). `crop` is the (left, top) of the result in the scaled image."""

    original_size: Size
    scaled_size: Size
    crop: tuple[int, int]
    processed_size: Size


@dataclass(frozen=True)
class View:
    name: str
    rule: str
    side: int | None
    flip: bool = False
    """Mirrors the result left to right. The geometry is that of the result before it."""
    least: int | None = None
    """The lower end, for a rule that takes a range of sides."""

    def __str__(self) -> str:
        sides = "-".join(str(side) for side in (self.least, self.side) if side)
        rule = f"{self.rule}:{sides}" if sides else self.rule
        rule += FLIP if self.flip else ""
        return f"{self.name}={rule}" if self.name else rule

    def geometry(self, size: Size, patch_size: int) -> Geometry:
        if self.side is None:
            return _exact(size, patch_size)
        if self.least:
            stretch = _area_target if self.rule == "area" else _glm_target
            target = stretch(size, self.least, self.side, patch_size)
            return _centred(size, target, target)
        if self.rule == "lanczos":
            side = max(1, self.side // patch_size) * patch_size
            width, height = (int(side * length / min(size)) for length in size)
            return _centred(size, (width, height), (side, side))
        cell = 2 * patch_size
        if self.rule == "native":
            target = native_target(size, self.side, cell)
            scaled = _cover(size, target)
            width, height = (max(t, s // cell * cell) for t, s in zip(target, scaled, strict=True))
            return _centred(size, scaled, (width, height))
        if self.rule in ("square", "adm"):
            side = max(1, self.side // patch_size) * patch_size
            halvings = _halvings(size, side) if self.rule == "adm" else 0
            halved = size[0] >> halvings, size[1] >> halvings
            return _centred(size, _cover(halved, (side, side)), (side, side))
        bucket = _best_bucket(size, self.side, cell)
        return _centred(size, size if self.rule == "crop" else _cover(size, bucket), bucket)

    def apply(self, image: Image.Image, patch_size: int) -> tuple[np.ndarray, Geometry]:
        """The pixels of an RGB image under this view, as read-only uint8 [height, width, 3]."""
        import numpy as np

        from pipeline.images.resize import resize, resize_lanczos

        geometry = self.geometry(image.size, patch_size)
        width, height = geometry.processed_size
        across, down = map(min, geometry.scaled_size, geometry.processed_size)
        halvings = _halvings(image.size, width) if self.rule == "adm" else 0
        crop = *geometry.crop, across, down
        if self.rule == "lanczos":
            pixels = resize_lanczos(image, geometry.scaled_size, crop)
        else:
            pixels = resize(image, geometry.scaled_size, crop, halvings)
        if (across, down) != (width, height):
            pixels = np.pad(pixels, [(0, height - down), (0, width - across), (0, 0)])
        if self.flip:
            pixels = pixels[:, ::-1].copy()
        pixels.flags.writeable = False
        return pixels, geometry


def parse_views(specs: Sequence[str]) -> tuple[View, ...]:
    views = tuple(_parse_view(spec) for spec in specs)
    if not views:
        raise UsageError("No view is given. Pass one, such as --view native:800.")
    # Names become parts of member names, which WebDataset's reader lower-cases.
    names = {view.name.lower() for view in views}
    if len(views) > 1 and (len(names) < len(views) or "" in names):
        raise UsageError(
            f"The views {', '.join(map(str, views))} do not each have a name of their own. "
            "Name them, as in --view lo=square:256 --view hi=bucket:512."
        )
    return views


def _parse_view(spec: str) -> View:
    name, named, rest = (part.strip() for part in spec.rpartition("="))
    sizing, flip = rest.lower().removesuffix(FLIP), rest.lower().endswith(FLIP)
    if "+" in sizing:
        raise UsageError(f"The view {spec!r} has an unknown ending. The only one is {FLIP}.")
    rule, sided, side = (part.strip() for part in sizing.partition(":"))
    if named and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
        raise UsageError(
            f"The view {spec!r} has a name that cannot be part of a field's name. "
            "Use letters, digits, - and _, and start with a letter or a digit."
        )
    if rule in DEFAULT_RANGES:
        least, most = _parse_range(spec, rule, side) if sided else DEFAULT_RANGES[rule]
        return View(name, rule, most, flip, least)
    if rule not in DEFAULT_SIDES:
        raise UsageError(
            f"The view {spec!r} has an unknown rule. Write RULE or RULE:SIDE, "
            f"with one of the rules {', '.join([*DEFAULT_SIDES, *DEFAULT_RANGES])}."
        )
    if not sided:
        return View(name, rule, DEFAULT_SIDES[rule], flip)
    if rule == "exact":
        raise UsageError(f"The view {spec!r} has a side, but exact never scales. Write exact.")
    if not re.fullmatch("[0-9]{1,9}", side) or int(side) not in range(
        SIDE_STEP, MAX_SIDE + 1, SIDE_STEP
    ):
        raise UsageError(
            f"The view {spec!r} has a bad side. Give a multiple of {SIDE_STEP} up to {MAX_SIDE}, "
            f"such as {rule}:{DEFAULT_SIDES[rule]}."
        )
    return View(name, rule, int(side), flip)


def _parse_range(spec: str, rule: str, sides: str) -> tuple[int, int]:
    found = re.fullmatch("([0-9]{1,9})-([0-9]{1,9})", sides)
    if not found or not 0 < int(found[1]) <= int(found[2]) <= MAX_SIDE:
        example = "{}:{}-{}".format(rule, *DEFAULT_RANGES[rule])
        raise UsageError(
            f"The view {spec!r} has a bad range. Give the least and the greatest side, up to "
            f"{MAX_SIDE}, such as {example}."
        )
    return int(found[1]), int(found[2])


def _area_target(size: Size, least: int, most: int, cell: int) -> Size:
    """Emu3's and Apertus's rule, which keeps the area between the two sides' squares."""
    width, height = (round(length / cell) * cell for length in size)
    area = size[0] * size[1]
    if width * height > most**2:
        shrink = math.sqrt(area / most**2)
        width, height = (max(cell, math.floor(length / shrink / cell) * cell) for length in size)
    elif width * height < least**2:
        scale = math.sqrt(least**2 / area)
        width, height = (math.ceil(length * scale / cell) * cell for length in size)
    return width, height


def _glm_target(size: Size, least: int, most: int, cell: int) -> Size:
    """GLM-Image's rule, which scales both sides into the range and then halves them."""
    scale = max(1.0, least / min(size))
    if max(size) * scale > most:
        scale = most / max(size)
    width, height = (max(cell, round(length // 2 * scale / cell) * cell) for length in size)
    return width, height


def native_target(size: Size, side: int, cell: int) -> Size:
    width, height = (max(cell, round(length / cell) * cell) for length in size)
    area = size[0] * size[1]
    if width * height > side * side:
        scale = math.sqrt(side * side / area)
        width, height = (max(cell, math.floor(length * scale / cell) * cell) for length in size)
    elif width * height < MIN_NATIVE_AREA:
        scale = math.sqrt(MIN_NATIVE_AREA / area)
        width, height = (math.ceil(length * scale / cell) * cell for length in size)
    return width, height


@cache
def buckets(side: int, cell: int) -> tuple[Size, ...]:
    """The staircase of grids under `(side / cell)²` cells, from the widest to the tallest."""
    cells = max(1, side // cell) ** 2
    found = []
    columns, rows = cells, 1
    while columns:
        if max(columns, rows) <= MAX_BUCKET_ASPECT * min(columns, rows):
            found.append((columns * cell, rows * cell))
        if columns * (rows + 1) <= cells:
            rows += 1
        else:
            columns -= 1
    return tuple(found)


def _best_bucket(size: Size, side: int, cell: int) -> Size:
    def rank(bucket: Size) -> tuple[float, Size]:
        across, down = bucket[0] / size[0], bucket[1] / size[1]
        return (across / down if across < down else down / across), bucket

    # The share falls off on both sides of the image's own shape.
    staircase = buckets(side, cell)
    place = bisect.bisect(staircase, size[1] / size[0], key=lambda bucket: bucket[1] / bucket[0])
    return max(staircase[max(0, place - 2) : place + 2], key=rank)


def _halvings(size: Size, side: int) -> int:
    """`adm` halves an image while its shorter side is at least twice `side`."""
    return max(0, (min(size) // side).bit_length() - 1)


def _cover(size: Size, target: Size) -> Size:
    scale = max(target[0] / size[0], target[1] / size[1])
    return round(size[0] * scale), round(size[1] * scale)


def _centred(size: Size, scaled: Size, processed: Size) -> Geometry:
    left, top = (max(0, (have - want) // 2) for have, want in zip(scaled, processed, strict=True))
    return Geometry(size, scaled, (left, top), processed)


def _exact(size: Size, patch_size: int) -> Geometry:
    if size[0] % patch_size or size[1] % patch_size:
        raise SampleError(
            "wrong_size",
            f"the view exact needs sides that are multiples of {patch_size}, but the image is "
            f"{size[0]}×{size[1]}; choose a view that scales, such as native",
        )
    return Geometry(size, size, (0, 0), size)
