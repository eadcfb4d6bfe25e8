"""A simulated device: it holds a lock and sleeps for each token, and loads no torch."""

import os
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from pipeline import Job
from pipeline.errors import DeviceError
from pipeline.execution.driver import execute
from pipeline.execution.tokenizing import token_task


class StandInEngine:
    """An id follows from one pixel of its patch, so a mixed-up image shows."""

    def __init__(self, job, source, digest, seat, tokens_per_second=None, busy_log=None):
        self.device = SimpleNamespace(type="simulated")
        self.token_budget = job.token_budget or 1024
        self.details = {"device": "simulated", "token_budget": self.token_budget}
        self.lock = threading.Lock()
        self._config, self._rate, self._busy_log = source.config, tokens_per_second, busy_log

    def encode_pixels(self, images):
        patch, codes = self._config.patch_size, self._config.num_embeddings
        ids = [image[::patch, ::patch].sum(axis=2, dtype="int64") % codes for image in images]
        with self.lock:
            start = time.time()
            if self._rate:
                time.sleep(sum(grid.size for grid in ids) / self._rate)
            end = time.time()
        if self._busy_log:
            with open(Path(self._busy_log, str(os.getpid())), "a") as log:
                log.write(f"{start} {end}\n")
        return SimpleNamespace(ids=ids, widened=0, splits=0, seconds=end - start)


class BreakingEngine(StandInEngine):
    """The first one to be used fails for good, as a process does after a CUDA error."""

    def __init__(self, *arguments, broken):
        super().__init__(*arguments)
        self._broken = Path(broken)

    def encode_pixels(self, images):
        if not self._broken.exists():
            self._broken.write_text(str(os.getpid()))
        if self._broken.read_text() in ("", str(os.getpid())):
            raise DeviceError("the device failed: an illegal memory access was encountered")
        return super().encode_pixels(images)


def raise_while_loading(*_):
    raise RuntimeError("the driver is too old")


def exit_while_loading(*_):
    os._exit(1)


def simulate(load_engine=StandInEngine, on_progress=None, **options):
    """The real job around another engine."""
    task = token_task(Job(**options))
    make_worker = partial(task.make_worker, load_engine=load_engine)
    return execute(replace(task, make_worker=make_worker), on_progress)
