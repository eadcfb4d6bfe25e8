"""The one way from the bytes of an image file to upright RGB pixels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from PIL import Image

from pipeline.errors import SampleError
from pipeline.images import containers
from pipeline.images.arrays import SIDEWAYS, Size, plain_image, upright
from pipeline.images.formats import bmp, gif, heif, jpeg, jpeg_xl, png, tiff, webp
from pipeline.images.formats.pillow import PixelsEndEarly
from pipeline.images.formats.reader import Reader, truncated
from pipeline.images.settings import in_one_piece

READERS: dict[str, type[Reader]] = {
    "JPEG": jpeg.Jpeg,
    "PNG": png.Png,
    "WEBP": webp.WebP,
    "AVIF": heif.Avif,
    "HEIC": heif.Heic,
    "JXL": jpeg_xl.JpegXl,
    "GIF": gif.Gif,
    "BMP": bmp.Bmp,
    "TIFF": tiff.Tiff,
}

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif", "gif", "bmp"}
    | {"tif", "tiff"}
)
CODEC_EXTENSIONS = frozenset({"heic", "heif", "hif", "jxl"})
"""Apart from the others, because an output that began without them copies such fields."""

DECODER_BYTES_PER_PIXEL = 12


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


def is_image_field(name: str, *, codecs: bool = False) -> bool:
    extension = name.rpartition(".")[2].lower()
    return extension in IMAGE_EXTENSIONS or (codecs and extension in CODEC_EXTENSIONS)


def image_fields(names: Iterable[str]) -> list[str]:
    """HEIC and JPEG XL come last, as they need an extra and release 0.1.0 passed them over."""
    images = (name for name in names if is_image_field(name, codecs=True))
    return sorted(images, key=lambda name: not is_image_field(name))


def read_header(data: bytes, limits: ImageLimits = DEFAULT_LIMITS, page: int = 0) -> Header:
    return OpenImage(data, limits, page).header


def decode_image(data: bytes, limits: ImageLimits = DEFAULT_LIMITS, page: int = 0) -> Image.Image:
    return plain_image(OpenImage(data, limits, page).decode())


def count_pages(data: bytes) -> int:
    """At least 1, and never an error: a page that cannot be read says so when it is opened."""
    return len(tiff.find_pages(data)) if containers.is_tiff(data) else 1


class OpenImage:
    """An image whose header has passed the limits, for callers that look before they decode."""

    def __init__(self, data: bytes, limits: ImageLimits = DEFAULT_LIMITS, page: int = 0) -> None:
        if page and not 0 < page < count_pages(data):
            raise IndexError(f"the file has no page {page}")
        self._data, self._limits, self._page = data, limits, page
        self._format = containers.find_format(data)
        self._pixels = 0
        with self._blaming_the_file():
            reader = self._open()
            self._check_limits(reader.size)
        width, height = reader.size
        size = (height, width) if reader.orientation in SIDEWAYS else (width, height)
        self.header = Header(size, self._format, reader.pages)
        self._reader: Reader | None = reader

    def release(self) -> None:
        """Keeps only the header. The reader of a TIFF's page holds a copy of the whole file."""
        self._reader = None

    def decode(self) -> Image.Image:
        """An image that a view reads without a copy. `decode_image` gives a plain one."""
        # The caller may keep this object, which must not keep the pixels.
        with self._blaming_the_file():
            reader, self._reader = self._reader or self._open(), None
        with in_one_piece(reader.size):
            image = upright(self._load(reader), reader.orientation)
        if image.size != self.header.size:
            raise SampleError("corrupt_image", f"the {self._format} file's sizes disagree")
        return image

    def _load(self, reader: Reader) -> Image.Image:
        try:
            with self._blaming_the_file():
                return reader.load()
        except SampleError as error:
            if error.reason == "truncated_image" and self._limits.allow_truncated:
                with self._blaming_the_file():
                    if part := reader.load_partly():
                        return part
            raise

    def _open(self) -> Reader:
        if self._page:
            return tiff.Tiff(self._data, self._check_pixels, self._page)
        return READERS[self._format](self._data, self._check_pixels)

    def _check_limits(self, size: Size) -> None:
        width, height = size
        if min(size) < 1:
            raise ValueError(f"its size is {width}×{height}")
        self._check_pixels(size)
        if max(size) > self._limits.max_aspect * min(size):
            raise SampleError(
                "extreme_aspect",
                f"the image is {width}×{height}, over the limit of {self._limits.max_aspect:g} "
                "on the aspect ratio; see --aspect-limit",
            )

    def _check_pixels(self, size: Size) -> None:
        if size[0] * size[1] > self._limits.max_pixels:
            raise SampleError(
                "too_large",
                f"the image is {size[0]}×{size[1]}, over the limit of "
                f"{self._limits.max_pixels:,} pixels; see --max-megapixels",
            )
        self._pixels = max(self._pixels, size[0] * size[1])

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """Decoders raise nearly every type of exception for a damaged file."""
        try:
            yield
        except (SampleError, MemoryError, Warning):  # A warning is raised by the program's choice.
            raise
        except Exception as error:
            if isinstance(error, PixelsEndEarly) or READERS[self._format].is_cut(self._data):
                detail = f"the {self._format} file ends early, after {len(self._data):,} bytes"
                raise truncated(detail) from error
            # Decoders call a file broken when they run out of memory. If so, this raises too.
            bytes(DECODER_BYTES_PER_PIXEL * self._pixels)
            detail = f"the {self._format} file cannot be decoded: {str(error).strip()}"
            raise SampleError("corrupt_image", detail) from error
