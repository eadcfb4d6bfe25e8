"""Reads and decodes a shard ahead of the device, on threads and in bounded memory."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from pipeline.execution.attempt import Attempt
from pipeline.shards.sample import Sample
from pipeline.tokenize.isolation import IsolatedPreprocessor
from pipeline.tokenize.prepared import LeftOut, Prepared
from pipeline.tokenize.preprocess import Earlier, Preprocessor

MOST_PIXELS = 100_000_000
"""Being decoded at once in a worker, at up to 16 bytes each. A larger image is decoded alone."""
SAMPLE_OVERHEAD = 4096

Result = Prepared | LeftOut


class PixelBudget:
    def __init__(self, pixels: int) -> None:
        self._most, self._used = pixels, 0
        self._changed = threading.Condition()
        self._queue = threading.Lock()

    @contextmanager
    def admit(self, pixels: int) -> Iterator[None]:
        # Only the first in line waits for room, so small images cannot starve a large one.
        with self._queue, self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + pixels <= self._most)
            self._used += pixels
        try:
            yield
        finally:
            with self._changed:
                self._used -= pixels
                self._changed.notify_all()


class Decoders:
    """A worker's decoding threads, which its shards share."""

    def __init__(self, preprocessor: Preprocessor, threads: int, window_bytes: int) -> None:
        self.threads = threads
        self._preprocessor, self._window_bytes = preprocessor, window_bytes
        self._pool = ThreadPoolExecutor(threads, "decode")
        self._budget = PixelBudget(MOST_PIXELS)

    def close(self, wait: bool) -> None:
        self._pool.shutdown(wait)

    def map_ahead(
        self, samples: Iterator[Sample], attempt: Attempt, earlier: Earlier | None = None
    ) -> Generator[Result]:
        """Each sample's result, in order."""
        shard = attempt.shard.name
        with ExitStack() as stack:
            child = None
            if attempt.isolated:
                child = stack.enter_context(IsolatedPreprocessor(self._preprocessor))

            def prepare(sample: Sample) -> Result:
                with attempt.timed("decode"):
                    if child:
                        return child.prepare(sample, shard, earlier)
                    return self._preprocessor.prepare(sample, shard, self._budget.admit, earlier)

            def submit(sample: Sample) -> Future[Result]:
                attempt.stats.samples_read += 1
                return self._pool.submit(prepare, sample)

            window = _Window(self._window_bytes, 1 if child else 2 * self.threads + 2)
            stack.callback(window.close)
            threading.Thread(
                target=window.fill,
                args=(samples, submit),
                name="read",
                daemon=True,
            ).start()
            yield from window


class _Window:
    """The samples between the reader and the batch, bounded by their bytes.

    A sample's size in pixels is known only once it is decoded, so few may be undecoded.
    """

    def __init__(self, most_bytes: int, most_undecoded: int) -> None:
        self._most_bytes, self._most_undecoded = most_bytes, most_undecoded
        self._futures: deque[Future[Result]] = deque()
        self._bytes = self._undecoded = 0
        self._closed = self._filled = False
        self._error: BaseException | None = None
        lock = threading.RLock()
        self._room, self._supply = threading.Condition(lock), threading.Condition(lock)

    def fill(self, samples: Iterator[Sample], submit: Callable[[Sample], Future[Result]]) -> None:
        try:
            for sample in samples:
                with self._room:
                    self._room.wait_for(self._has_room)
                    if self._closed:
                        return
                    self._add(submit(sample), sum(map(len, sample.fields.values())))
        except BaseException as error:
            self._error = error
        finally:
            with self._supply:
                self._filled = True
                self._supply.notify()

    def __iter__(self) -> Iterator[Result]:
        while True:
            with self._supply:
                self._supply.wait_for(lambda: self._futures or self._filled)
                if self._error:
                    raise self._error
                if not self._futures:
                    return
                future = self._futures.popleft()
            result = future.result()
            with self._room:
                self._bytes -= result.size + SAMPLE_OVERHEAD
                self._room.notify()
            yield result

    def close(self) -> None:
        with self._room:
            self._closed = True
            while self._futures:
                self._futures.pop().cancel()
            self._room.notify()

    def _has_room(self) -> bool:
        fits = self._bytes < self._most_bytes and self._undecoded < self._most_undecoded
        return fits or self._closed

    def _add(self, future: Future[Result], raw_bytes: int) -> None:
        def decoded(done: Future[Result]) -> None:
            size = 0 if done.cancelled() or done.exception() else done.result().size
            with self._room:
                self._bytes += size - raw_bytes
                self._undecoded -= 1
                self._room.notify()

        self._bytes += raw_bytes + SAMPLE_OVERHEAD
        self._undecoded += 1
        self._futures.append(future)
        future.add_done_callback(decoded)
        self._supply.notify()
