"""What a reader of a format offers."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType

from PIL import Image

from pipeline.errors import SampleError
from pipeline.images.arrays import Size

CheckSize = Callable[[Size], None]
"""Refuses a canvas that is too large. A reader calls it before anything allocates one."""

CODECS_ADVICE = "install shardtok's codecs extra on every node: pip install '.[codecs]'"


class Reader:
    """Its constructor parses the header. Any exception but SampleError means a damaged file."""

    size: Size
    """Of the image that `load` gives."""
    orientation = 1
    pages = 1

    def __init__(self, data: bytes, check_size: CheckSize) -> None:
        raise NotImplementedError

    def load(self) -> Image.Image:
        """All the pixels, as RGB."""
        raise NotImplementedError

    def load_partly(self) -> Image.Image | None:
        """What a truncated file has before the cut, in the formats that can give it."""
        return None

    @staticmethod
    def is_cut(data: bytes) -> bool:
        """Whether a file that failed to decode ends before its own structure does."""
        raise NotImplementedError


def truncated(detail: str) -> SampleError:
    return SampleError("truncated_image", detail)


def unsupported(what: str) -> SampleError:
    return SampleError("unsupported_image", f"{what}; convert it to PNG")


def import_codec(module: str, format: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SampleError("unsupported_image", f"the file is {format}; {CODECS_ADVICE}") from None
