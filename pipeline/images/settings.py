"""Pillow's settings belong to the program. These few are changed for a moment, and put back.

No argument stands in for them. Those that decide a result are changed only while a header is
parsed, and only if they differ from what we need.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from PIL import Image

PIXELS_IN_A_BLOCK = 4 << 20
LARGE_BLOCK = 1 << 30

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A loader's worker must not inherit it locked.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
_block_sizes: list[int] = []  # The first is the program's.


@contextmanager
def overriding(module: ModuleType, **settings: object) -> Iterator[None]:
    with _lock:
        theirs = {name: getattr(module, name) for name in settings}
        changed = [name for name in settings if theirs[name] != settings[name]]
        try:
            for name in changed:
                setattr(module, name, settings[name])
            yield
        finally:
            for name in changed:
                setattr(module, name, theirs[name])


@contextmanager
def allowing(size: tuple[int, int]) -> Iterator[None]:
    """Lifts Pillow's limit on pixels, if it would refuse a header that has passed ours."""
    with _lock:
        limit = Image.MAX_IMAGE_PIXELS
        is_over = limit is not None and size[0] * size[1] > limit
        with overriding(Image, MAX_IMAGE_PIXELS=None if is_over else limit):
            yield


@contextmanager
def in_one_piece(size: tuple[int, int]) -> Iterator[None]:
    """Has Pillow allocate a large image whole, so that it goes back to the system when freed.

    In Pillow's blocks of 16 MB it would stay in its thread's malloc arena. Six threads that took
    turns at 52 megapixels kept 2.2 GB.
    """
    if size[0] * size[1] <= PIXELS_IN_A_BLOCK:
        yield
        return
    with _lock:
        _block_sizes.append(Image.core.get_block_size())
        Image.core.set_block_size(max(_block_sizes[0], LARGE_BLOCK))
    try:
        yield
    finally:
        with _lock:
            Image.core.set_block_size(_block_sizes.pop())
