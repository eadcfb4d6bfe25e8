"""The claim of one run on an output.

Leases are numbered files. Taking one is the exclusive create of the next number. Its holder
rewrites it every few seconds, and stops when there is a higher one. No clock is compared with
another's: a holder is dead when its file stays the same while we watch.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from pipeline.errors import LeaseError, NotFoundError, RefusedError, StorageError, UsageError
from pipeline.output.layout import META, Output
from pipeline.output.records import from_mapping, to_json

log = logging.getLogger(__name__)

LEASES = META + "leases"
QUICK_BEAT_SECONDS = 3.0
QUICK_BEATS = 100
BEAT_SECONDS = 10.0
"""After the first beats, since a versioned bucket keeps each. A failed beat is repeated quickly."""
WATCH_SECONDS = 30
"""Earlier releases watch for this long too, which bounds BEAT_SECONDS."""
RELEASE_SECONDS = 4.0
CHECK_HOLDS_SECONDS = 0.2
"""A burst of writes shares one check. A pause that could lose the lease is far longer."""


@dataclass(frozen=True)
class Holder:
    run: str = ""
    host: str = "an unknown host"
    pid: int = 0
    pid_space: str = ""
    """The boot and the PID namespace in which `pid` means something."""
    beat: int = 0
    time: float = 0.0
    """For people only."""
    released: bool = False
    progress: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_known_dead(self) -> bool:
        if not self.pid_space or self.pid_space != _pid_space():
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except psutil.Error:
            return False


@dataclass
class Claim:
    """A lease as anyone can check it, on any node."""

    output: Output
    number: int
    _checked_at: float = -CHECK_HOLDS_SECONDS

    def check(self) -> None:
        if time.monotonic() - self._checked_at < CHECK_HOLDS_SECONDS:
            return
        asked_at = time.monotonic()
        highest = max(_numbers(self.output), default=0)
        if highest < self.number:
            raise RefusedError(f"the lease of {self.output} has vanished. Is its disk mounted?")
        if highest > self.number:
            raise LeaseError(
                f"another run took {self.output} over while this one was paused or cut off, "
                "so this one has stopped writing."
            )
        self._checked_at = asked_at


class Lease:
    def __init__(self, output: Output, number: int, holder: Holder) -> None:
        self.number, self.run = number, holder.run
        self.check = Claim(output, number).check
        self.progress: Mapping[str, Any] = {}
        """Goes out with each beat, for `shardtok status`."""
        self.lost: LeaseError | None = None
        self._output, self._holder = output, holder
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        """Never waits long: an unreleased lease only makes the next run watch it first."""
        self._ended.set()
        self._thread.join(RELEASE_SECONDS)

    def _beat(self) -> None:
        # A request is not repeated here: the next beat is the retry, and it must be on time.
        output = self._output.with_patience(0)
        pause = QUICK_BEAT_SECONDS
        while not self.lost:
            ended, pause = self._ended.wait(pause), QUICK_BEAT_SECONDS
            self._holder = replace(
                self._holder,
                beat=self._holder.beat + 1,
                time=time.time(),
                released=ended,
                progress=self.progress,
            )
            if ended:
                output = output.with_patience(RELEASE_SECONDS)
            try:
                check = Claim(output, self.number).check
                check()
                output.storage.put(_url(output, self.number), to_json(self._holder), check)
                if self._holder.beat >= QUICK_BEATS:
                    pause = BEAT_SECONDS
            except LeaseError as error:
                self.lost = error
            except StorageError as error:
                log.debug("the lease was not renewed: %s", error)
            if ended:
                return


@contextlib.contextmanager
def hold_lease(output: Output) -> Iterator[Lease]:
    try:
        lease = _take(output)
    except StorageError as error:
        raise UsageError(f"bad output: {error}") from None
    try:
        yield lease
    finally:
        lease.release()


def current_holder(output: Output) -> Holder | None:
    """Whoever took the lease last, unless they released it."""
    holder = _read(output, max(numbers)) if (numbers := _numbers(output)) else None
    return None if holder is None or holder.released else holder


def _take(output: Output) -> Lease:
    last = max(_numbers(output), default=0)
    if last:
        _wait_until_free(output, last)
    run = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()) + "-" + secrets.token_hex(4)
    holder = Holder(run, socket.gethostname(), os.getpid(), _pid_space(), time=time.time())
    url, data = _url(output, last + 1), to_json(holder)
    won = output.storage.create(url, data)
    # Old numbers are removed, so a slow run could create one again that is long outdated.
    if not won or max(numbers := _numbers(output), default=0) != last + 1:
        raise _busy(output, current_holder(output) or Holder())
    if not output.storage.honours_exclusive_create(url, data):
        output.storage.remove(url)
        raise UsageError(
            f"the store of {output} lets a file be created twice (it ignores If-None-Match), so "
            "two runs could write the output at once. Upgrade it, or write to another store."
        )
    for number in numbers:
        if number <= last:
            with contextlib.suppress(StorageError):
                output.storage.remove(_url(output, number))
    return Lease(output, last + 1, holder)


def _wait_until_free(output: Output, number: int) -> None:
    first = _read(output, number)
    if first.released or first.is_known_dead:
        return
    log.info(
        "The lease is held by process %s on %s. Watching for up to %d s whether it is alive.",
        *(first.pid, first.host, WATCH_SECONDS),
    )
    # Counting reads, not seconds, means that an outage of the store does not pass for silence.
    for _ in range(WATCH_SECONDS):
        time.sleep(1)
        holder = _read(output, number)
        if holder.released or holder.is_known_dead:
            return
        if holder != first:
            raise _busy(output, holder)


def _busy(output: Output, holder: Holder) -> LeaseError:
    who = f" (process {holder.pid} on {holder.host})" if holder.pid else ""
    return LeaseError(
        f"another run is writing {output}{who}. Wait for it; `shardtok status` shows its progress."
    )


def _url(output: Output, number: int) -> str:
    return output.path(f"{LEASES}/{number:08d}.json")


def _numbers(output: Output) -> list[int]:
    stems = (name.removesuffix(".json") for name in output.storage.list(output.path(LEASES)))
    return [int(stem) for stem in stems if stem.isdecimal()]


def _read(output: Output, number: int) -> Holder:
    try:
        return from_mapping(Holder, json.loads(output.storage.read(_url(output, number))))
    except (NotFoundError, ValueError, TypeError, AttributeError):
        return Holder()


def _pid_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
