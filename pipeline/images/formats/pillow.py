"""Pillow's decoders, apart from the settings that a program may have given them.

Pillow keeps its list of formats and its tolerance of damage in module globals, and programs change
those. So the readers name a plug-in's class, and decode by ways that consult no setting.
"""

from __future__ import annotations

import io

from PIL import Image, ImageFile


class PixelsEndEarly(Exception):
    pass


def decode(
    file: ImageFile.ImageFile, coded: bytes, *options: int, partly: bool = False
) -> Image.Image:
    """Runs the decoder of a file's one tile. Unlike `load`, this never passes over an error."""
    ((decoder, box, _, arguments),) = file.tile
    assert box
    image = Image.new(file.mode, (box[2] - box[0], box[3] - box[1]))
    if file.palette and file.mode == "P":
        image.putpalette(file.palette)
    arguments = arguments if isinstance(arguments, tuple) else (arguments,)
    try:
        image.frombytes(coded, decoder, *arguments, *options)
    except ValueError:
        if not partly:
            raise
    return image


def load(file: ImageFile.ImageFile, data: bytes, *, partly: bool = False) -> Image.Image:
    """For formats with several tiles, or with a decoder that reads the file itself."""
    file.fp = _NoSilentEnd(data)
    try:
        file.load()
    except PixelsEndEarly:
        if not partly:
            raise
        file.tile = []
    return file


class _NoSilentEnd(io.BytesIO):
    def read(self, size: int | None = -1) -> bytes:
        if not (data := super().read(size)) and size:
            raise PixelsEndEarly
        return data
