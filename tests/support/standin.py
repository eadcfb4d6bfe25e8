"""A simulated device: it holds a lock and sleeps for each token, and loads no torch."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from pipeline import Job
from pipeline.errors import DeviceError
from pipeline.execution.driver import execute
from pipeline.model.llada.spec import LladaSpec
from pipeline.model.source import locate_model
from pipeline.tokenize.task import tokenize_task


class SimulatedEncoder:
    """An `ImageEncoder`. An id follows from one pixel of its patch, so a mixed-up image shows."""

    def __init__(self, spec, options, tokens_per_second=None, busy_log=None):
        self.device = SimpleNamespace(type="simulated")
        self.token_budget = options.token_budget or 1024
        self.details = {"device": "simulated", "token_budget": self.token_budget}
        self.lock, self.running = threading.Lock(), nullcontext
        self._spec, self._rate, self._busy_log = spec, tokens_per_second, busy_log

    def encode_pixels(self, images):
        patch, codes = self._spec.patch_size, self._spec.codebook_size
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


class BreakingEncoder(SimulatedEncoder):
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


class WrongEncoder(SimulatedEncoder):
    """Gives other ids, and no error."""

    def encode_pixels(self, images):
        return super().encode_pixels([image // 2 for image in images])


class FailingEncoder(SimulatedEncoder):
    """Passes its probe, which is one image, and fails at the first real work."""

    calls = 0

    def encode_pixels(self, images):
        self.calls += 1
        if self.calls > 1:
            raise DeviceError("the device failed: uncorrectable ECC error encountered")
        return super().encode_pixels(images)


def raise_while_loading(*_):
    raise RuntimeError("the driver is too old")


def exit_while_loading(*_):
    os._exit(1)


@dataclass(frozen=True)
class SimulatedSpec(LladaSpec):
    """It has a real checkpoint's recipe, so the real job can resume its outputs."""

    encoder: Callable = SimulatedEncoder

    def load(self, resources, options):
        return nullcontext(self.encoder(self, options))


def simulate(encoder=SimulatedEncoder, on_progress=None, **options):
    """The real job around a simulated encoder."""
    job = Job(**options)
    return execute(tokenize_task(job, SimulatedSpec(locate_model(job.model), encoder)), on_progress)
