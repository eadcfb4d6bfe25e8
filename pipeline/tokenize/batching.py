"""Batches, and the queue in which they wait for the device.

The shard that came first goes first, and the other fills the gaps. If they took turns, they would
end together, and the device would wait while both are uploaded and the next two are opened.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import PriorityQueue
from typing import Any, TypeVar

from pipeline.execution.watchdog import Liveness

T = TypeVar("T")
R = TypeVar("R")

SLOWEST_BATCH_SECONDS = 600.0
"""A batch may take this long whatever the stall timeout. After that the device counts as hung."""


def batch_within(
    items: Iterable[T], load: Callable[[T], Sequence[int]], limits: Sequence[int]
) -> Iterator[list[T]]:
    """Batches in the items' order, each within all `limits` or else of one item."""
    batch: list[T] = []
    used = [0] * len(limits)
    for item in items:
        own = load(item)
        used = [before + more for before, more in zip(used, own, strict=True)]
        if batch and any(amount > limit for amount, limit in zip(used, limits, strict=True)):
            yield batch
            batch, used = [], list(own)
        batch.append(item)
    if batch:
        yield batch


class DeviceQueue:
    def __init__(self, threads: int) -> None:
        self._depth = threads + 1
        self._pool = ThreadPoolExecutor(threads, "device")
        self._waiting: PriorityQueue[tuple[float, int, Callable[[], Any], Future[Any]]]
        self._waiting = PriorityQueue()
        self._numbers = itertools.count()
        self._numbering = threading.Lock()
        self._moved_at = time.monotonic()

    def map(
        self, work: Callable[[T], R], batches: Iterable[T], liveness: Liveness
    ) -> Iterator[tuple[T, R]]:
        """Each batch with its result, in order, while the next ones run."""
        ahead: deque[tuple[T, Future[R]]] = deque()
        try:
            for batch in batches:
                ahead.append((batch, self._submit(work, batch, liveness.began_at)))
                while ahead and (len(ahead) > self._depth or ahead[0][1].done()):
                    yield self._take(ahead, liveness)
            while ahead:
                yield self._take(ahead, liveness)
        finally:
            for _, future in ahead:
                future.cancel()

    def _submit(self, work: Callable[[T], R], batch: T, rank: float) -> Future[R]:
        future: Future[R] = Future()
        with self._numbering:
            self._waiting.put((rank, next(self._numbers), lambda: work(batch), future))
        self._pool.submit(self._run_first)
        return future

    def _run_first(self) -> None:
        *_, work, future = self._waiting.get()
        if future.set_running_or_notify_cancel():
            self._moved_at = time.monotonic()
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    def _take(self, ahead: deque[tuple[T, Future[R]]], liveness: Liveness) -> tuple[T, R]:
        batch, future = ahead[0]
        while not wait([future], 0.2).done:
            if time.monotonic() - self._moved_at < SLOWEST_BATCH_SECONDS:
                liveness.beat()
        ahead.popleft()
        return batch, future.result()
