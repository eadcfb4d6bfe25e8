"""Moves a batch to the device and its ids back, while the device works on another batch."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# Takes patches on the device, and gives ids and features there.
Work = Callable[[Tensor], tuple[Tensor, Tensor]]


class HostStreams:
    """On a CPU nothing moves, and the work is done when its call returns."""

    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock

    def run(self, work: Work, patches: Tensor) -> tuple[Tensor, Tensor, float]:
        """Ids on the host, features on the device, and the seconds that the device worked."""
        with self._lock:
            start = time.perf_counter()
            return *work(patches), time.perf_counter() - start

    def compute(self) -> AbstractContextManager[object]:
        return nullcontext()

    def side(self) -> AbstractContextManager[object]:
        return nullcontext()


class CudaStreams:
    """The lock is held only while kernels are queued, so the next batch queues behind this one.

    Copies run on a second stream, where they overlap the batch before. They use no pinned memory
    and no `record_stream`: after a sticky CUDA error, freeing such a tensor aborts the process.
    """

    def __init__(self, lock: threading.Lock, device: torch.device) -> None:
        self._lock, self._device = lock, device
        self._compute = torch.cuda.default_stream(device)
        self._side = torch.cuda.Stream(device, priority=-1)
        # PyTorch keeps cuDNN's plans for each thread and never frees them. Callers come and go.
        self._launcher = ThreadPoolExecutor(1, "launch")

    def run(self, work: Work, patches: Tensor) -> tuple[Tensor, Tensor, float]:
        start = torch.cuda.Event(enable_timing=True)
        # A blocking event sleeps, where the default would spin on a core that decoding needs.
        end = torch.cuda.Event(enable_timing=True, blocking=True)
        with self.side():
            uploaded = patches.to(self._device)

        def launch() -> tuple[Tensor, Tensor]:
            with self._lock, torch.no_grad(), torch.cuda.device(self._device):
                start.record(self._compute)
                ids, features = work(uploaded)
                end.record(self._compute)
            return ids, features

        ids, features = self._launcher.submit(launch).result()
        end.synchronize()
        with self.side():
            return ids.cpu(), features, start.elapsed_time(end) / 1000

    def compute(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._compute)

    def side(self) -> AbstractContextManager[object]:
        """For small work that must not wait behind another thread's batch."""
        return torch.cuda.stream(self._side)
