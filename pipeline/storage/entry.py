"""A file at one version, and what a kind of store must be able to do with files."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Protocol, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Entry:
    url: str
    size: int
    version: str
    """Size and ETag, or size and modification time."""


class Retry(Protocol):
    def __call__(self, request: Callable[[], T], /) -> T: ...


class Store(Protocol):
    """Methods that make many requests take `retry`, so that a fault repeats only one of them."""

    def list(self, folder: str, deep: bool, retry: Retry) -> Iterator[Entry]: ...

    def stat(self, url: str) -> Entry | None: ...

    def open(self, url: str, offset: int) -> tuple[BinaryIO, Entry]: ...

    def read(self, url: str) -> bytes: ...

    def put(self, url: str, data: BinaryIO, guard: Callable[[], None], retry: Retry) -> None: ...

    def create(self, url: str, data: bytes) -> None: ...

    def remove(self, url: str) -> None: ...
