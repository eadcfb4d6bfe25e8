"""The members of a GNU, pax or ustar archive, read strictly.

`tarfile` takes a cut or a damaged header for the end of the archive, and reads an extended header
of any size into memory. Here an archive is whole only if it has an end marker and nothing after it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal

from pipeline.errors import ShardError
from pipeline.shards.compression import TarBytes

BLOCK = 512
END_MARKER = bytes(BLOCK)
SKIP_BYTES = 1 << 20
MAX_EXTENDED_HEADER = 16 << 20
MAX_NAME = 1 << 16
# Writers pad to a record of 10 KiB. Far more is a file that was allocated and never filled.
MAX_PADDING = 4 << 20

MemberKind = Literal["file", "hard link", "symbolic link", "sparse file", "other"]
MEMBER_KINDS: dict[bytes, MemberKind] = {
    b"0": "file",
    b"\0": "file",
    b"7": "file",
    b"1": "hard link",
    b"2": "symbolic link",
    b"S": "sparse file",
}
FLAGS_WITHOUT_DATA = b"123456"
EXTENDED_FLAGS = b"xXgLK"
PAX_RECORD = re.compile(rb"(\d{1,20}) ([^=]+)=")
PAX_KEYWORDS = (b"path", b"size", b"GNU.sparse.name", b"GNU.sparse.size")


class UnfilledError(EOFError):
    """The file has its full size, but zeros stand where the rest of the archive should be."""


@dataclass(frozen=True)
class Member:
    name: str
    kind: MemberKind
    size: int


class TarReader:
    """Iterate for members, and call `read` for the data of the current one.

    A cut raises EOFError, and any other damage ShardError.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._bytes = TarBytes(stream)
        self._size = 0
        self.saw_every_member = False
        self.is_between_members = False
        """After a cut: the file ends just where a member's first header would begin."""

    @property
    def position(self) -> int:
        return self._bytes.position

    def __iter__(self) -> Iterator[Member]:
        while member := self._next_member():
            self._size = member.size
            end = self.position + _padded(member.size)
            yield member
            while self.position < end:
                self._take(min(end - self.position, SKIP_BYTES))
        self._check_padding()

    def read(self) -> bytes:
        return self._take(self._size)

    def _take(self, size: int) -> bytes:
        data = self._bytes.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _next_member(self) -> Member | None:
        extended: dict[bytes, bytes] = {}
        while (header := self._next_header(bool(extended))) != END_MARKER:
            flag = header[156:157]
            try:
                _check_header(header)
                if flag not in EXTENDED_FLAGS:
                    return self._member(header, extended)
                extended |= self._extended_header(flag, _number(header[124:136]))
            except ValueError as error:
                raise self._damaged(str(error)) from None
        if extended:
            raise self._damaged("an extended header has no member")
        return None

    def _next_header(self, is_extended: bool) -> bytes:
        is_first = self.position == 0
        header = self._bytes.read(BLOCK)
        if is_first:
            _check_is_tar(header)
        if len(header) < BLOCK:
            self.is_between_members = not header and not is_extended
            raise EOFError
        return header

    def _extended_header(self, flag: bytes, size: int) -> dict[bytes, bytes]:
        if size > MAX_EXTENDED_HEADER:
            raise ValueError(f"an extended header claims {size:,} bytes")
        data = self._take(_padded(size))[:size]
        if flag == b"L":
            return {b"path": data.partition(b"\0")[0]}
        return _pax_records(data) if flag in b"xX" else {}

    def _member(self, header: bytes, extended: dict[bytes, bytes]) -> Member:
        flag = header[156:157]
        name = header[:100].partition(b"\0")[0]
        if header[257:263] == b"ustar\0" and header[345]:
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
        size = int(extended[b"size"]) if b"size" in extended else _number(header[124:136])
        if size < 0 or len(name) > MAX_NAME:
            raise ValueError("a member has an impossible size or name")
        kind = MEMBER_KINDS.get(flag, "other")
        if b"GNU.sparse.name" in extended or b"GNU.sparse.size" in extended:
            kind = "sparse file"
        has_more_holes = flag == b"S" and header[482]
        while has_more_holes:
            has_more_holes = self._take(BLOCK)[504]
        size = 0 if flag in FLAGS_WITHOUT_DATA else size
        return Member(name.decode("utf-8", "surrogateescape"), kind, size)

    def _check_padding(self) -> None:
        end = self.position
        self.saw_every_member = True
        # Reading to the very end also makes a decompressor compare its checksum.
        while data := self._bytes.read(SKIP_BYTES):
            if data.count(0) < len(data):
                raise ShardError(
                    "corrupt_shard",
                    f"data follows the end marker at byte {end - BLOCK:,}, and other readers would "
                    "miss it; copy the shard again or, if tars were joined with cat, pass them "
                    "one by one",
                )
            if self.position - end > MAX_PADDING:
                self.saw_every_member = False
                raise UnfilledError

    def _damaged(self, cause: str) -> ShardError:
        return ShardError(
            "corrupt_shard",
            f"the tar is damaged before byte {self.position:,} ({cause}); "
            "copy or make the shard again",
        )


def _check_is_tar(header: bytes) -> None:
    if not header:
        raise ShardError("empty_shard", "the file is empty; copy or make the shard again")
    if header == END_MARKER or header[257:262] == b"ustar":
        return
    # The oldest tars have no magic, and a cut may come before it: look for mode, owner and group.
    if re.match(rb"[ 0-7]{6}[ 0-7\0]{2}", header[100:108]) and b"\0" in header[:157]:
        return
    if header[156:157] == b"V" and not any(header[100:124]):  # tar --label writes neither
        return
    if header.startswith(b"PAR1"):
        raise ShardError("not_a_tar", "the file is Parquet; pass --input-format parquet")
    if header.startswith(b"PK\3\4"):
        raise ShardError("not_a_tar", "the file is a zip; make shards of it with shardtok ingest")
    is_page = header.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
    raise ShardError(
        "not_a_tar",
        f"the file starts with {header[:60]!r}, so it is "
        + ("a web page, perhaps a server's error message" if is_page else "no tar")
        + "; copy or make the shard again",
    )


def _check_header(header: bytes) -> None:
    # A sum does not change when bytes shift, but the place of the magic does.
    if header[257:262] not in (b"ustar", bytes(5)):
        raise ValueError("a header is not where one should be")
    stated = _number(header[148:156])
    summed = header[:148] + b" " * 8 + header[156:]
    unsigned = sum(summed)
    # Some old writers sum signed bytes.
    if stated != unsigned and stated != unsigned - 256 * sum(byte > 127 for byte in summed):
        raise ValueError("a header fails its checksum")


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip()
    if digits.strip(b"01234567"):
        raise ValueError("a header has text in place of a number")
    return int(digits or b"0", 8)


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records = {}
    start = 0
    while start < len(data) and data[start]:
        match = PAX_RECORD.match(data, start)
        end = start + int(match[1]) if match else 0
        if not match or end <= match.end() or data[end - 1 : end] != b"\n":
            raise ValueError("a pax header is malformed")
        if match[2] in PAX_KEYWORDS:
            records[match[2]] = data[match.end() : end - 1]
        start = end
    return records


def _padded(size: int) -> int:
    return size + -size % BLOCK
