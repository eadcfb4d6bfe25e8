"""`--keep` and `--omit`. A list is searched as sorted 128-bit numbers in a file that is mapped."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import UsageError
from pipeline.filters.candidate import Candidate
from pipeline.filters.user_files import UserFile
from pipeline.output.attachments import Attachment
from pipeline.output.layout import Output
from pipeline.output.records import digest
from pipeline.storage.cache import cached_file

PAIR = np.dtype("<u8,<u8")
"""As in DataComp's subsets: the high half of a number, and then the low half."""
_CHUNK = 1 << 20


def entry_digest(text: str) -> bytes:
    return hashlib.md5(text.encode(errors="surrogatepass"), usedforsecurity=False).digest()


def search(index: np.ndarray, number: bytes) -> int | None:
    pair = np.frombuffer(number[7::-1] + number[:7:-1], PAIR)
    place = int(index.searchsorted(pair)[0])
    return place if index[place : place + 1].tobytes() == pair.tobytes() else None


@dataclass(frozen=True)
class EntryList:
    """Picklable. Each process maps the index when it first needs it."""

    file: UserFile
    by: str
    attachment: Attachment
    size: int
    """Of distinct entries."""

    @classmethod
    def open(cls, file: UserFile, by: str, output: Output) -> EntryList:
        path = file.fetch() if file.is_datacomp else None
        path = path or cached_file(
            f"lists/{digest([file.version, by])}", partial(_write_index, file.entries(by))
        )
        checksum, size = _check_index(_map_index(path, file), file)
        if not size:
            raise UsageError(f"{file} has no entries.")
        return cls(file, by, Attachment.of(path, checksum, output), size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "index"}

    @cached_property
    def index(self) -> np.ndarray:
        return _map_index(self.attachment.fetch(), self.file)

    @property
    def places(self) -> int:
        return len(self.index)

    def find(self, sample: Candidate) -> list[int]:
        """The places in the index of the entries that name this sample."""
        places = map(self._place, sample.names(self.by))
        return [place for place in places if place is not None]

    def unmatched(self, is_matched: np.ndarray) -> Iterator[str]:
        """The entries as they were written. `is_matched` has a flag for each place."""
        texts = list_entries(self.file, self.by)
        return (t for t in texts if (place := self._place(t)) is not None and not is_matched[place])

    def _place(self, text: str) -> int | None:
        number = _uid_number(text) if self.file.is_datacomp else entry_digest(text)
        return search(self.index, number) if number else None


@dataclass(frozen=True)
class ListFilter:
    option: str
    """`keep` or `omit`."""
    entries: EntryList

    @property
    def recipe(self) -> Mapping[str, Any]:
        return {self.option: self.entries.attachment.digest, "by": self.entries.by}

    @property
    def paths(self) -> frozenset[str]:
        return frozenset({self.entries.by})

    def __call__(self, sample: Candidate) -> str | None:
        found = sample.matched[self.option] = self.entries.find(sample)
        return None if bool(found) == (self.option == "keep") else self.option


def list_entries(file: UserFile, by: str) -> Iterator[str]:
    if file.is_datacomp:
        return (f"{high:016x}{low:016x}" for high, low in _map_index(file.fetch(), file))
    return file.entries(by)


def _uid_number(text: str) -> bytes | None:
    try:
        return bytes.fromhex(text) if len(text) == 32 else None
    except ValueError:
        return None


def _write_index(entries: Iterable[str], path: Path) -> None:
    with open(path, "wb") as file:
        file.writelines(map(entry_digest, entries))
    if path.stat().st_size:
        # Sorted in the file's own pages, which the system may write out when memory is short.
        numbers = np.memmap(path, "S16", "r+")
        numbers.sort()
        numbers.view(np.uint64).byteswap(inplace=True)
        numbers.flush()


def _map_index(path: Path, file: UserFile) -> np.ndarray:
    if not file.is_datacomp:
        return np.asarray(np.memmap(path, PAIR, "r")) if path.stat().st_size else np.empty(0, PAIR)
    try:
        index = np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise UsageError(f"{file} is not a NumPy array of numbers.") from None
    if index.ndim != 1 or [kind for _, kind in index.dtype.descr] != ["<u8", "<u8"]:
        raise UsageError(f"{file} has the dtype {index.dtype}, and not DataComp's u8,u8.")
    return np.asarray(index).view(PAIR)


def _check_index(index: np.ndarray, file: UserFile) -> tuple[str, int]:
    """The checksum and the count of its distinct entries."""
    checksum, distinct = hashlib.sha256(index[:1].tobytes()), len(index[:1])
    for start in range(0, len(index), _CHUNK):
        part = index[start : start + _CHUNK + 1]
        high, low = part["f0"], part["f1"]
        same = high[1:] == high[:-1]
        if np.where(same, low[1:] < low[:-1], high[1:] < high[:-1]).any():
            raise UsageError(f"{file} is not sorted. Save it again after numpy.sort.")
        new = part[1:][~same | (low[1:] != low[:-1])]
        checksum.update(new.tobytes())
        distinct += len(new)
    return checksum.hexdigest(), distinct
