"""A shard's plain tar bytes, whatever compression its first bytes show."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import sys
import zlib
from typing import Any, BinaryIO

from pipeline.errors import ShardError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
    # Parallel compressors start with a skippable frame.
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
SIGNATURE_BYTES = 10
XZ_READ_BYTES = 8192
ZSTD_LONG_WINDOWS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


class TarBytes:
    """Reads a stream forwards only. Its own errors pass through, unlike a decompressor's."""

    def __init__(self, stream: BinaryIO) -> None:
        self._source = _Source(stream)
        match = SIGNATURES.match(self._source.head)
        self._compression = match.lastgroup if match else None
        self._file = _decompressor(self._compression, self._source)
        self.position = 0

    def read(self, size: int) -> bytes:
        """`size` bytes, or fewer at the end. EOFError if compressed data stops in mid-stream."""
        try:
            data = self._file.read(size)
        except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if error is self._source.error:
                raise
            raise ShardError(
                "corrupt_shard",
                f"its {self._compression} data is damaged ({error}); copy or make the shard again",
            ) from error
        self.position += len(data)
        return data


class _Source:
    """Puts the bytes that showed the compression back in front, and joins short reads."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.error: OSError | None = None
        self.head = b""
        self.head = self.read(SIGNATURE_BYTES)

    def read(self, size: int) -> bytes:
        parts = []
        if self.head:
            parts.append(self.head[:size])
            self.head, size = self.head[size:], size - len(parts[0])
        try:
            while size > 0 and (part := self._stream.read(size)):
                parts.append(part)
                size -= len(part)
        except OSError as error:
            self.error = error
            raise
        return b"".join(parts)  # no copy for a single part


class _XzStreams:
    """The format allows zeros after each stream, which `lzma.LZMAFile` takes for a cut."""

    def __init__(self, source: _Source) -> None:
        self._source = source
        self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def read(self, size: int) -> bytes:
        parts = []
        while size > 0:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(b"\0")
                while not data and (more := self._source.read(XZ_READ_BYTES)):
                    data = more.lstrip(b"\0")
                if not data:
                    break
                self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self._stream.needs_input and not (data := self._source.read(XZ_READ_BYTES)):
                raise EOFError
            parts.append(self._stream.decompress(data, size))
            size -= len(parts[-1])
        return b"".join(parts)


def _decompressor(compression: str | None, source: Any) -> Any:
    match compression:
        case "gzip":
            return gzip.GzipFile(fileobj=source, mode="rb")
        case "bzip2":
            return bz2.BZ2File(source)
        case "xz":
            return _XzStreams(source)
        case "zstd":
            return zstd.ZstdFile(source, options=ZSTD_LONG_WINDOWS)
    return source
