"""Copies of Pillow whose settings belong to shardtok alone.

Pillow keeps its limits, its tolerance of truncated files and its list of decoders in module
globals. Many training programs change those, and setting them around a call would race with other
threads. So its Python modules are imported once more under another name. The compiled code is
shared, and a decoded image passes to the program's own Pillow without a copy.
"""

from __future__ import annotations

import importlib
import importlib.util
import io
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import PIL
from PIL import Image, ImageFile

PLUGINS = {
    "PNG": "Png",
    "WEBP": "WebP",
    "AVIF": "Avif",
    "GIF": "Gif",
    "BMP": "Bmp",
    "TIFF": "Tiff",
}

_importing = threading.Lock()
_thread = threading.local()


def open_as(
    format: str, check_size: Callable[[tuple[int, int]], None], lenient: bool, data: bytes
) -> ImageFile.ImageFile:
    """Parses the header. `check_size` may refuse the canvas that GIF allocates for that."""
    with _importing:
        reader = _reader(format, lenient)
    _thread.check_size = check_size
    try:
        return reader(io.BytesIO(data))
    finally:
        del _thread.check_size


def adopt(image: Image.Image) -> Image.Image:
    """The same pixels, as an image of the program's own Pillow and without metadata."""
    return Image.Image()._new(image.im)


@cache
def _reader(format: str, lenient: bool) -> type[ImageFile.ImageFile]:
    plugin = _import(_package(lenient), f"{PLUGINS[format]}ImagePlugin")
    if format == "AVIF":
        # Images are decoded side by side already.
        plugin.DEFAULT_MAX_THREADS = 1
    return getattr(plugin, f"{PLUGINS[format]}ImageFile")


@cache
def _package(lenient: bool) -> str:
    name = "_shardtok_lenient_PIL" if lenient else "_shardtok_strict_PIL"
    spec = importlib.util.spec_from_file_location(name, PIL.__file__)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])

    image, image_file = _import(name, "Image"), _import(name, "ImageFile")
    image._decompression_bomb_check = _check_size
    image.Exif.load = _forgiving(image.Exif.load)
    image_file.LOAD_TRUNCATED_IMAGES = lenient
    # A decoder takes the GIL back after each block.
    image_file.MAXBLOCK = 1 << 20
    # In blocks of 16 MB, a huge image stays in its thread's malloc arena after it is freed. In one
    # piece it goes back to the system. This setting alone is the whole process's.
    Image.core.set_block_size(max(Image.core.get_block_size(), 1 << 30))
    _import(name, "TiffImagePlugin")  # parses EXIF for every format
    return name


def _import(package: str, name: str) -> Any:
    module: ModuleType = importlib.import_module(f"{package}.{name}")
    # Odd metadata would flood the log, or cost the image where warnings are errors.
    vars(module)["warnings"] = SimpleNamespace(warn=lambda *args, **kwargs: None)
    return module


def _check_size(size: tuple[int, int], **_: object) -> None:
    if hasattr(_thread, "check_size"):
        _thread.check_size(size)


def _forgiving(load: Callable[[Image.Exif, bytes], None]) -> Callable[[Image.Exif, bytes], None]:
    """The JPEG and AVIF readers parse EXIF as they open a file, and would fail with it."""

    def load_or_ignore(exif: Image.Exif, data: bytes) -> None:
        with suppress(Exception):
            load(exif, data)

    return load_or_ignore
