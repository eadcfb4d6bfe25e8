"""The command `shardtok` with a device that `chaos.py` can spoil, one node at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast
from unittest import mock

from pipeline.cli import app
from pipeline.errors import DeviceError
from pipeline.model.llada.spec import LladaSpec
from pipeline.model.spec import LoadOptions
from pipeline.resources import Resources
from pipeline.tokenize.encoders import encoder_for_job
from tests.support.standin import SimulatedEncoder

CONDITION = "CHAOS_GPU_CONDITION"
"""On a node, the path of a file. If that exists, it says `wrong` or `failing`."""
REAL_MODEL = "CHAOS_REAL_MODEL"
TOKENS_PER_SECOND = 6000
"""Of a node's simulated device. Slow enough that a run lives through several faults."""


@dataclass(frozen=True)
class SpoilableSpec(LladaSpec):
    real: bool = False

    @contextmanager
    def load(self, resources: Resources, options: LoadOptions) -> Iterator[Any]:
        file = os.getenv(CONDITION)
        simulated = SimulatedEncoder(self, options, TOKENS_PER_SECOND if file else None)
        loaded: Any = super().load(resources, options) if self.real else nullcontext(simulated)
        with loaded as encoder:
            if file:
                encoder.encode_pixels = _spoilable(encoder.encode_pixels, Path(file))
            yield encoder


def _spoilable(encode: Any, file: Path) -> Any:
    # Only a new process gives wrong ids. Nothing checks a worker's ids after its probe.
    is_wrong = file.exists() and file.read_text() == "wrong"

    def encode_pixels(images: Any) -> Any:
        if file.exists() and file.read_text() == "failing":
            raise DeviceError("the device failed: uncorrectable ECC error encountered")
        return encode([image[::-1].copy() for image in images] if is_wrong else images)

    return encode_pixels


def spoilable_device() -> AbstractContextManager[object]:
    def spec(*arguments: Any) -> SpoilableSpec:
        source = cast(LladaSpec, encoder_for_job(*arguments)).source
        return SpoilableSpec(source, real=REAL_MODEL in os.environ)

    return mock.patch("pipeline.tokenize.task.encoder_for_job", spec)


def main() -> None:
    with spoilable_device():
        app.main()
