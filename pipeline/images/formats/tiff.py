"""A page of a TIFF, if its tags name a variant that Pillow is known to read rightly."""

from __future__ import annotations

import io
import itertools
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from pipeline.images import colour, settings, tags
from pipeline.images.containers import MAX_PARTS, ends_in_text
from pipeline.images.formats import pillow
from pipeline.images.formats.reader import CheckSize, Reader, truncated, unsupported
from pipeline.images.tags import Directory

# The tags that decide the pixels: layout, colours, strips, tiles, and each compression's options.
PIXEL_TAGS = {256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320}
PIXEL_TAGS |= {322, 323, 324, 325, 338, 339, 347, *range(512, 522), *range(529, 533)}
IMAGE_DEPTH = 32997

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE, CMYK, YCBCR, LAB = 0, 1, 2, 3, 5, 6, 8
COLOURS = {WHITE_IS_ZERO: 1, BLACK_IS_ZERO: 1, RGB: 3, PALETTE: 1, CMYK: 4, YCBCR: 3, LAB: 3}
RAW, OLD_JPEG, JPEG, DEFLATE = 1, 6, 7, (8, 32946)
# The others are the kinds of fax, LZW, PackBits, ThunderScan, LZMA and Zstandard.
COMPRESSIONS = {RAW, OLD_JPEG, JPEG, *DEFLATE, 2, 3, 4, 32771, 5, 32773, 32809, 34925, 50000}
UNSIGNED, FLOAT = 1, 3
STRAIGHT_ALPHA = 2
PREVIEW_OR_MASK = 0b101
FULL_RANGE = (0, 255, 128, 255, 128, 255)


class Tiff(Reader):
    def __init__(self, data: bytes, check_size: CheckSize, page: int = 0) -> None:
        pages = find_pages(data)
        if not (directory := pages[page]):
            raise truncated(f"the TIFF file ends early, after {len(data):,} bytes")
        self.pages, self._page = len(pages), directory
        number = self._page.integer
        self.size = number(Tag.ImageWidth, 0), number(Tag.ImageLength, 0)
        check_size((number(Tag.TileWidth, 0), number(Tag.TileLength, 0)))
        self._compression = number(Tag.Compression, RAW)
        self._photometric = number(Tag.PhotometricInterpretation, -1)
        self._samples = number(Tag.SamplesPerPixel, 1)
        self._is_planar = self._samples > 1 and number(Tag.PlanarConfiguration, 1) == 2
        self._bits = number(Tag.BitsPerSample, 1)
        if variant := self._unknown_variant():
            raise unsupported(f"the TIFF has {variant}")
        self._data = self._with_only_this_page()
        self._open()
        with suppress(struct.error, ValueError):
            xmp = b"" if number(Tag.Orientation, 0) else bytes(self._page.integers(Tag.XMLPacket))
            self.orientation = number(Tag.Orientation, 0) or tags.orientation(None, xmp)

    def load(self) -> Image.Image:
        self._check_pieces()
        return self._load(partly=False)

    def load_partly(self) -> Image.Image | None:
        return self._load(partly=True) if self._compression == RAW else None

    @staticmethod
    def is_cut(data: bytes) -> bool:
        directories, is_cut = _directories(data)
        try:
            for tag in PIXEL_TAGS if directories else ():
                directories[0].integers(tag)
        except struct.error:
            return True
        return is_cut

    def _unknown_variant(self) -> str | None:
        page, photometric = self._page, self._photometric
        formats = set(page.integers(Tag.SampleFormat, UNSIGNED))
        extras = page.integers(Tag.ExtraSamples)
        if page.data.startswith(b"MM\0+"):
            return "BigTIFF's layout in big-endian order"
        if _is_preview(page) and page.integers(Tag.SubIFDs):
            return "a camera raw file's layout, with only a preview as its page"
        if self._compression not in COMPRESSIONS:
            return f"compression {self._compression}"
        if photometric not in (*COLOURS, -1) or page.integer(Tag.InkSet, 1) != 1:
            return f"a rare colour space (photometric interpretation {photometric})"
        if page.integer(IMAGE_DEPTH, 1) > 1:
            return "three dimensions"
        if formats not in ({UNSIGNED}, {FLOAT}):
            return "signed or complex numbers"
        if formats == {FLOAT} and self._compression != RAW and page.layout.order == ">":
            return "compressed floats in big-endian order"
        if self._compression == JPEG and self._bits != 8 and (self._bits, self._samples) != (12, 1):
            return f"JPEG compression of {self._bits} bits"
        if photometric == PALETTE and 0 < max(page.integers(Tag.ColorMap, 0)) < 256:
            return "a palette of 8 bits, where 16 are the standard"
        if self._is_planar and not self._planes_are_known(extras):
            return f"{self._samples} separate planes of {self._bits} bits"
        return None

    def _planes_are_known(self, extras: tuple[int, ...]) -> bool:
        colours = COLOURS.get(self._photometric, 1)
        if self._compression == OLD_JPEG:
            return True
        if self._samples != colours + len(extras) or self._photometric == LAB:
            return False
        if self._compression != RAW:
            return colours > 1 or not any(extras)
        is_plain = self._bits == 8 and self._page.integer(Tag.FillOrder, 1) == 1
        return is_plain and (self._photometric, extras) in (
            (RGB, ()),
            (RGB, (STRAIGHT_ALPHA,)),
            (CMYK, ()),
        )

    def _check_pieces(self) -> None:
        """Pillow leaves a missing strip or tile black, and libtiff fills in one that is cut."""
        page, (width, height) = self._page, self.size
        if self._compression == OLD_JPEG:
            return
        starts = page.integers(Tag.StripOffsets) or page.integers(Tag.TileOffsets)
        lengths = page.integers(Tag.StripByteCounts) or page.integers(Tag.TileByteCounts)
        across = page.integer(Tag.TileWidth, 0) or width
        down = page.integer(Tag.TileLength, 0) or page.integer(Tag.RowsPerStrip, 0) or height
        needed = (
            -(-width // across) * -(-height // down) * (self._samples if self._is_planar else 1)
        )
        if len(starts) < needed or not all(starts[:needed]):
            raise truncated("the TIFF lacks some of its strips or tiles")
        for start, length in zip(starts[:needed], lengths, strict=False):
            if self._compression != RAW and self._is_cut_piece(start, length):
                raise truncated("the TIFF lacks the end of a strip or tile")

    def _is_cut_piece(self, start: int, length: int) -> bool:
        piece = self._page.data[start : start + length]
        if len(piece) < length:
            return True
        if self._compression == JPEG:
            return b"\xff\xd9" not in piece
        # libtiff stops before the checksum. Inflating twice is slow, so it takes a suspicion.
        if self._compression in DEFLATE and (bytes(16) in piece or ends_in_text(piece)):
            return not _deflate_ends(piece)
        return False

    def _open(self) -> TiffImagePlugin.TiffImageFile:
        with self._naming_the_variant(), settings.overriding(TiffImagePlugin, READ_LIBTIFF=False):
            file = TiffImagePlugin.TiffImageFile(io.BytesIO(self._data))
        if self._photometric == YCBCR and self._compression == RAW and self._samples > 1:
            self._check_raw_ycbcr(file)
        return file

    def _load(self, *, partly: bool) -> Image.Image:
        file = self._open()
        # Where Pillow allocates the image itself, it applies the program's limit.
        file.im = Image.new(file.mode, file.size).im
        with self._naming_the_variant():
            image = pillow.load(file, self._data, partly=partly)
        return colour.to_rgb(image, self._bits, self._photometric == WHITE_IS_ZERO)

    @contextmanager
    def _naming_the_variant(self) -> Iterator[None]:
        """The layouts that Pillow refuses depend on its version."""
        try:
            yield
        except (SyntaxError, ValueError, OSError) as error:
            is_unknown = str(error).startswith(("unknown pixel mode", "unknown raw mode"))
            if is_unknown or (self._is_planar and 0 in self._page.integers(Tag.ExtraSamples)):
                layout = f"{self._samples} samples of {self._bits} bits"
                raise unsupported(f"the TIFF has {layout}") from error
            raise

    def _check_raw_ycbcr(self, file: TiffImagePlugin.TiffImageFile) -> None:
        """Pillow before 13 takes it for RGB, and 13 reads only the plainest kind."""
        is_plain = self._page.integers(Tag.YCbCrSubSampling) == (1, 1)
        is_plain &= file.tag_v2.get(Tag.ReferenceBlackWhite, FULL_RANGE) == FULL_RANGE
        if file.mode != "YCbCr" or not is_plain:
            raise unsupported("the TIFF has uncompressed YCbCr")

    def _with_only_this_page(self) -> bytes:
        """Without other pages and metadata, Pillow neither fails on them nor turns the image."""
        page, layout = self._page, self._page.layout
        wanted = PIXEL_TAGS if self._is_planar else PIXEL_TAGS - {Tag.PlanarConfiguration}
        for tag in wanted:
            page.integers(tag)  # Pillow would only warn of a value outside the file.
        entries = [layout.entry.pack(*entry) for entry in page.entries() if entry[0] in wanted]
        directory = b"".join([layout.count.pack(len(entries)), *entries, layout.pointer.pack(0)])
        data, size = memoryview(page.data), layout.pointer.size
        # The new directory is no longer than the old one, and takes its place.
        before = data[:size], layout.pointer.pack(page.offset), data[2 * size : page.offset]
        return b"".join([*before, directory, data[page.offset + len(directory) :]])


def find_pages(data: bytes) -> list[Directory | None]:
    """At least one. None stands for what a cut took away.

    Previews, masks and a pyramid's smaller levels are no pages, unless there is no other.
    """
    directories, is_cut = _directories(data)
    pages: list[Directory | None] = [each for each in directories if not _is_preview(each)]
    if is_cut or not directories:
        return [*pages, None]
    return pages or [directories[0]]


def _directories(data: bytes) -> tuple[list[Directory], bool]:
    """Those whose entries are whole, and whether their chain leaves the file."""
    pointer = tags.NumberLayout.of(data).pointer
    found: dict[int, Directory] = {}
    try:
        (offset,) = pointer.unpack_from(data, pointer.size)
        while offset and offset not in found and len(found) < MAX_PARTS:
            directory = Directory(data, offset)
            if directory.end > len(data):
                return list(found.values()), True
            found[offset] = directory
            (offset,) = pointer.unpack_from(data, directory.end)
    except struct.error:
        return list(found.values()), True
    return list(found.values()), False


def _is_preview(page: Directory) -> bool:
    # Tags are sorted, and these two are the lowest.
    first = {entry[0] for entry in itertools.islice(page.entries(), 2)}
    with suppress(struct.error):
        if Tag.NewSubfileType in first:
            return bool(page.integer(Tag.NewSubfileType, 0) & PREVIEW_OR_MASK)
        return Tag.SubfileType in first and page.integer(Tag.SubfileType, 1) == 2
    return False


def _deflate_ends(piece: bytes) -> bool:
    inflater = zlib.decompressobj()
    with suppress(zlib.error):
        for start in range(0, len(piece), 1 << 14):
            inflater.decompress(piece[start : start + (1 << 14)])
    return inflater.eof
