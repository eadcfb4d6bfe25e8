"""The ISO base media file format: the boxes that hold AVIF, HEIC and some JPEG XL."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.images.containers import MAX_PARTS

VERSION_AND_FLAGS = 4


def boxes(data: bytes | memoryview) -> Iterator[tuple[bytes, memoryview, bool]]:
    """Each box's type and body, and whether it is whole."""
    rest = memoryview(data)
    for _ in range(MAX_PARTS):
        length, start = int.from_bytes(rest[:4]) or len(rest), 8
        if length == 1:
            length, start = int.from_bytes(rest[8:16]), 16
        if len(rest) < start or length < start:
            return
        yield bytes(rest[4:8]), rest[start:length], length <= len(rest)
        rest = rest[length:]


def is_cut(data: bytes) -> bool:
    return not all(is_whole for _, _, is_whole in boxes(data))


def child(data: bytes | memoryview, wanted: bytes) -> memoryview:
    return next((body for kind, body, _ in boxes(data) if kind == wanted), memoryview(b""))


class _Fields:
    """Reads the numbers of a box that starts with a version and flags."""

    def __init__(self, body: memoryview) -> None:
        self.rest = body[VERSION_AND_FLAGS:]
        self.version, self.flags = int.from_bytes(body[:1]), int.from_bytes(body[1:4])

    def read(self, length: int) -> int:
        number, self.rest = int.from_bytes(self.rest[:length]), self.rest[length:]
        return number

    def repeat(self, length: int) -> Iterator[int]:
        """Reads a count, and goes round that often while there are bytes left."""
        for index in range(min(self.read(length), MAX_PARTS)):
            if not self.rest:
                return
            yield index


class Items:
    """The pictures, tiles and metadata of an AVIF or HEIC file."""

    def __init__(self, data: bytes) -> None:
        self._data, self._meta = data, child(data, b"meta")[VERSION_AND_FLAGS:]

    def primary_property(self, wanted: bytes) -> memoryview | None:
        primary = int.from_bytes(child(self._meta, b"pitm")[VERSION_AND_FLAGS:])
        group = child(self._meta, b"iprp")
        properties = dict(enumerate(boxes(child(group, b"ipco")), 1))
        links = _Fields(child(group, b"ipma"))
        for _ in links.repeat(4):
            item = links.read(4 if links.version else 2)
            for _ in links.repeat(1):
                index = links.read(2) & 0x7FFF if links.flags & 1 else links.read(1) & 0x7F
                if item == primary and index in properties and properties[index][0] == wanted:
                    return properties[index][1]
        return None

    def coded_pictures(self) -> Iterator[memoryview]:
        """The last piece of each picture or tile that is coded as AV1 or HEVC."""
        infos = _Fields(child(self._meta, b"iinf"))
        infos.read(4 if infos.version else 2)
        coded = set()
        for _, body, _ in boxes(infos.rest):
            info = _Fields(body)
            item = info.read(4 if info.version > 2 else 2)
            if info.rest[2:6] in (b"av01", b"hvc1"):
                coded.add(item)

        places = _Fields(child(self._meta, b"iloc"))
        offset_size, length_size = divmod(places.read(1), 16)
        base_size, index_size = divmod(places.read(1), 16)
        id_size = 4 if places.version > 1 else 2
        for _ in places.repeat(id_size):
            item = places.read(id_size)
            is_in_file = not (places.version and places.read(2) & 15)
            places.read(2)
            base, start, length = places.read(base_size), 0, 0
            for _ in places.repeat(2) if length_size else ():
                places.read(index_size if places.version else 0)
                start, length = base + places.read(offset_size), places.read(length_size)
            if item in coded and is_in_file:
                yield memoryview(self._data)[start : start + length]
