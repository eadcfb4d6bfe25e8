"""Files that a node fetches or builds once, and that all its processes then share."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.storage.client import Storage
from pipeline.storage.files import Entry


def cached_file(name: str, create: Callable[[Path], None]) -> Path:
    """`name` must change with the content. Of several processes, only one calls `create`."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardtok" / name
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_name(f"{path.name}.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                partial.unlink(missing_ok=True)
                create(partial)
                with open(partial, "rb") as written:
                    os.fsync(written.fileno())
                partial.rename(path)
    except OSError as error:
        raise UsageError(
            f"Cannot keep a copy of {path.name} in {path.parent}: {error}. "
            "Make room, or point XDG_CACHE_HOME at another disk."
        ) from error
    return path


def download(storage: Storage, file: Entry | str, path: Path) -> None:
    with storage.open(file) as stream, open(path, "wb") as copy:
        shutil.copyfileobj(stream, copy, 1 << 22)
