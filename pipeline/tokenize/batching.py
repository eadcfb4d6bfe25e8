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
from dataclasses import dataclass
from queue import PriorityQueue
from typing import TYPE_CHECKING, Any, TypeVar

from pipeline.execution.watchdog import Liveness
from pipeline.model.spec import Encoded, EncodedBatch, ImageEncoder

if TYPE_CHECKING:
    import numpy as np

    from pipeline.tokenize.prepared import Prepared, SizedImage

T = TypeVar("T")
R = TypeVar("R")

SLOWEST_BATCH_SECONDS = 600.0
"""A batch may take this long whatever the stall timeout. After that the device counts as hung."""
SHAPE_WINDOW_BYTES = 256 << 20
"""Of the samples that may wait for more images of their shapes."""
_SAMPLE_OVERHEAD_BYTES = 2048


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


@dataclass(frozen=True)
class ShapeBatch:
    images: dict[int, SizedImage]
    """Of one shape, by their numbers in the shard. There may be none."""
    completes: list[Prepared]
    """The next samples in order, whose images are all in this batch or in earlier ones."""


def batch_by_shape(
    samples: Iterable[Prepared], token_budget: int, window_bytes: int = SHAPE_WINDOW_BYTES
) -> Iterator[ShapeBatch]:
    """A shape's batch leaves when it is full, or when its first image is a window behind.

    The batches follow from the samples alone, so a retry makes the same ones.
    """
    # In the order of their first images, since a batch that leaves is taken out.
    unfilled: dict[tuple[int, ...], dict[int, SizedImage]] = {}
    waiting: deque[tuple[Prepared, int]] = deque()  # With the count of images up to its end.
    seen = held_bytes = 0

    def release(images: dict[int, SizedImage]) -> ShapeBatch:
        nonlocal held_bytes
        first_unsent = min(next(iter(unfilled.values()), [seen]))
        completes = []
        while waiting and waiting[0][1] <= first_unsent:
            completes.append(waiting.popleft()[0])
            held_bytes -= completes[-1].size + _SAMPLE_OVERHEAD_BYTES
        return ShapeBatch(images, completes)

    def release_oldest() -> ShapeBatch:
        return release(unfilled.pop(next(iter(unfilled))) if unfilled else {})

    for sample in samples:
        waiting.append((sample, seen + len(sample.images)))
        held_bytes += sample.size + _SAMPLE_OVERHEAD_BYTES
        for image in sample.images:
            batch = unfilled.setdefault(image.pixels.shape, {})
            batch[seen] = image
            seen += 1
            if (len(batch) + 1) * image.tokens > token_budget:
                yield release(unfilled.pop(image.pixels.shape))
        while held_bytes > window_bytes:
            yield release_oldest()
    while waiting:
        yield release_oldest()


def encode_by_shape(
    samples: Iterable[Prepared], encoder: ImageEncoder, queue: DeviceQueue, liveness: Liveness
) -> Iterator[tuple[list[Prepared], list[EncodedBatch]]]:
    """Runs of samples in their order, each with the results of its images in that order."""

    def encode(batch: ShapeBatch) -> EncodedBatch:
        pixels = [image.pixels for image in batch.images.values()]
        return encoder.encode_pixels(pixels) if pixels else Encoded([])

    results: dict[int, np.ndarray] = {}
    numbers = itertools.count()
    batches = batch_by_shape(samples, encoder.token_budget)
    for batch, encoded in queue.map(encode, batches, liveness):
        results.update(zip(batch.images, encoded.ids, strict=True))
        ids = [results.pop(next(numbers)) for sample in batch.completes for _ in sample.images]
        yield batch.completes, [Encoded(ids, encoded.widened, encoded.splits, encoded.seconds)]


class DeviceQueue:
    def __init__(self, threads: int) -> None:
        self._depth = threads + 1
        self._pool = ThreadPoolExecutor(threads, "device")
        self._waiting: PriorityQueue[tuple[float, int, Callable[[], Any], Future[Any]]]
        self._waiting = PriorityQueue()
        self._numbers = itertools.count()
        self._numbering = threading.Lock()
        self._moved_at = time.monotonic()

    def close(self, wait: bool) -> None:
        self._pool.shutdown(wait)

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
