"""The one way from the bytes of an image file to upright RGB pixels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import ExifTags, Image

from pipeline.errors import SampleError
from pipeline.images import colour, containers, pillow
from pipeline.images.arrays import SIDEWAYS, plain_image, upright
from pipeline.images.formats.jpeg import Jpeg

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif", "gif", "bmp"}
    | {"tif", "tiff"}
)

DECODER_BYTES_PER_PIXEL = 12

# Pillow scales grey of 2 and 4 bits up to 8, but not its colour key.
COLOUR_KEY_SCALES = {"L;2": 85, "L;4": 17}


@dataclass(frozen=True)
class ImageLimits:
    max_pixels: int = 180_000_000
    max_aspect: float = 200
    allow_truncated: bool = False


DEFAULT_LIMITS = ImageLimits()


@dataclass(frozen=True)
class Header:
    size: tuple[int, int]  # upright
    format: str
    pages: int  # above 1 only for TIFF: the frames of an animation are not pages


def is_image_field(name: str) -> bool:
    return name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


def read_header(data: bytes, limits: ImageLimits = DEFAULT_LIMITS) -> Header:
    return OpenImage(data, limits).header


def decode_image(data: bytes, limits: ImageLimits = DEFAULT_LIMITS) -> Image.Image:
    return plain_image(OpenImage(data, limits).decode())


class OpenImage:
    """An image whose header has passed the limits, for callers that look before they decode."""

    def __init__(self, data: bytes, limits: ImageLimits = DEFAULT_LIMITS) -> None:
        self._data, self._limits = data, limits
        self._format = containers.find_format(data)
        self._png = containers.split_png(data) if self._format == "PNG" else None
        self._pixels = 0
        if self._format == "WEBP":
            self._check_pixels(containers.webp_size(data))
        with self._blaming_the_file():
            self._file = self._open(lenient=False)
            width, height = self._check_limits(self._file)
        self._orientation = _orientation(self._file)
        self.header = Header(
            size=(height, width) if self._orientation in SIDEWAYS else (width, height),
            format=self._format,
            pages=containers.count_tiff_pages(data) if self._format == "TIFF" else 1,
        )

    def decode(self) -> Image.Image:
        if self._png:
            self._png.check_sums()
        try:
            image = self._load_rgb(lenient=False)
        except SampleError as error:
            if error.reason != "truncated_image" or not self._limits.allow_truncated:
                raise
            image = self._load_rgb(lenient=True)
        return upright(image, self._orientation)

    def _open(self, *, lenient: bool) -> Any:
        if self._format == "JPEG":
            return Jpeg(self._data)
        data = self._png.to_bytes() if self._png else self._data
        open_data = partial(pillow.open_as, self._format, self._check_pixels, lenient)
        try:
            file: Any = open_data(data)
        except ValueError:
            if self._format != "AVIF":
                raise
            file = open_data(containers.without_avif_exif(data))
        if self._png:
            file.info.update(self._png.orientation_info)
        if self._format == "TIFF":
            # There Pillow turns the image itself, and fails if its EXIF is broken.
            file.load_end = lambda: None
        return file

    def _check_limits(self, file: Any) -> tuple[int, int]:
        width, height = file.size
        if self._format == "TIFF":
            tags = file.tag_v2
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
            tile = tags.get(ExifTags.Base.TileWidth, 0), tags.get(ExifTags.Base.TileLength, 0)
            self._check_pixels((int(tile[0]), int(tile[1])))
        self._check_pixels((width, height))
        if max(width, height) > self._limits.max_aspect * min(width, height):
            raise SampleError(
                "extreme_aspect",
                f"the image is {width}×{height}, over the limit of {self._limits.max_aspect:g} "
                "on the aspect ratio; see --aspect-limit",
            )
        return width, height

    def _check_pixels(self, size: tuple[int, int]) -> None:
        if size[0] * size[1] > self._limits.max_pixels:
            raise SampleError(
                "too_large",
                f"the image is {size[0]}×{size[1]}, over the limit of "
                f"{self._limits.max_pixels:,} pixels; see --max-megapixels",
            )
        self._pixels = max(self._pixels, size[0] * size[1])

    def _load_rgb(self, *, lenient: bool) -> Image.Image:
        with self._blaming_the_file():
            # The caller may keep this object, which must not keep the unconverted pixels.
            file, self._file = self._file or self._open(lenient=lenient), None
            if isinstance(file, Jpeg):
                return colour.to_rgb(file.load_partly() if lenient else file.load(), {})
            key = file.info.get("transparency")
            layout = file.tile[0].args if self._png and file.tile else ""
            file.load()
            image = pillow.adopt(file)
            if key is not None and layout == "RGB;16B":
                return colour.whiten_16_bit_key(image, self._load_low_bytes(lenient), key)
            if key is not None:
                image.info["transparency"] = _scale_key(key, COLOUR_KEY_SCALES.get(layout))
            return colour.to_rgb(image, getattr(file, "tag_v2", {}))

    def _load_low_bytes(self, lenient: bool) -> Image.Image:
        file = self._open(lenient=lenient)
        file.tile = [file.tile[0]._replace(args="RGB;16L")]
        file.load()
        return pillow.adopt(file)

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """Decoders raise nearly every type of exception for a damaged file."""
        try:
            yield
        except (SampleError, MemoryError):
            raise
        except Exception as error:
            # For the other formats Pillow says so of any pixel data that does not add up.
            says_cut = self._format in ("JPEG", "TIFF") and "truncated" in str(error).lower()
            if says_cut or containers.is_cut_short(self._format, self._data):
                detail = f"the {self._format} file ends early, after {len(self._data):,} bytes"
                raise SampleError("truncated_image", detail) from error
            # Decoders call a file broken when they run out of memory. If so, this raises too.
            bytes(DECODER_BYTES_PER_PIXEL * self._pixels)
            detail = f"the {self._format} file cannot be decoded: {error}"
            raise SampleError("corrupt_image", detail) from error


def _scale_key(key: Any, scale: int | None) -> Any:
    return key * scale if scale and key * scale <= 255 else key


def _orientation(file: Any) -> int:
    if isinstance(file, Jpeg):
        return file.orientation
    # The PNG reader's own `getexif` decodes the image, to look for EXIF behind the pixels.
    reader: Any = super(type(file), file) if file.format == "PNG" else file
    try:
        return int(reader.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1
