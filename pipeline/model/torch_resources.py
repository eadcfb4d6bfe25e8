"""Gives PyTorch a worker's device and cores, for any family of encoder."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.errors import DeviceError
from pipeline.resources import Resources

log = logging.getLogger(__name__)

THREADS_BESIDE_A_GPU = 4


@contextmanager
def use_resources(resources: Resources) -> Iterator[str]:
    """Yields the device's name. The thread count is the process's, so it is restored afterwards."""
    on_gpu = resources.device != "cpu" and torch.cuda.is_available()
    if resources.device == "cuda" and not on_gpu:
        if os.path.exists("/dev/nvidiactl"):
            raise DeviceError(
                f"this node has a GPU that PyTorch {torch.__version__} cannot use. Check the "
                "driver and PyTorch's build, or pass --gpus-per-worker 0"
            )
        log.warning("A node declares a GPU that it does not have, so its CPU does the work.")
    threads_before = torch.get_num_threads()
    torch.set_num_threads(min(resources.cores, THREADS_BESIDE_A_GPU) if on_gpu else resources.cores)
    try:
        yield "cuda" if on_gpu else "cpu"
    finally:
        torch.set_num_threads(threads_before)
