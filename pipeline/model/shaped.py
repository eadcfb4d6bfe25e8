"""Runs an encoder that takes images of one shape at a time. Padding would change its results."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.model import hardware
from pipeline.model.patches import grid_of
from pipeline.model.runner import DeviceRunner
from pipeline.model.spec import Encoded, EncoderSpec, LoadOptions
from pipeline.model.torch_resources import use_resources
from pipeline.resources import Resources

log = logging.getLogger(__name__)

Encode = Callable[[Tensor], Tensor]
"""From uint8 [images, height, width, 3] on the device to each image's ids or stored latents."""
Load = Callable[[torch.device, torch.dtype], Encode]


@contextmanager
def open_shaped(
    spec: EncoderSpec, load: Load, resources: Resources, options: LoadOptions
) -> Iterator[ShapedRunner]:
    if options.compile or options.fused:
        log.warning("--compile and --fused have no effect on %s.", spec.name)
    with use_resources(resources) as name, _exact_convolutions():
        device, precision = hardware.choose_device(name), options.precision
        if precision == "auto" and device.type == "cuda":
            precision = spec.gpu_precision
        budget = options.token_budget or hardware.default_pixel_budget(device) // spec.patch_size**2
        runner = ShapedRunner(load, spec.patch_size, device, precision, budget or 1)
        details = ", ".join(f"{key} {value}" for key, value in runner.details.items())
        log.info("Loaded %s: %s", spec.name, details)
        yield runner


@contextmanager
def _exact_convolutions() -> Iterator[None]:
    """By default cuDNN rounds float32 convolutions to TF32, which changes ids.

    `cudnn.flags` knows only the older of PyTorch's two switches for that. It raises an error, or
    leaves TF32 on, in a program that has used `fp32_precision`.
    """
    cudnn: Any = torch.backends.cudnn

    def choose(deterministic: bool, benchmark: bool, conv: str, rnn: str) -> None:
        cudnn.deterministic, cudnn.benchmark = deterministic, benchmark
        cudnn.allow_tf32 = conv == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv, rnn

    precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    before = cudnn.deterministic, cudnn.benchmark, *precisions
    choose(deterministic=True, benchmark=False, conv="ieee", rnn="ieee")
    try:
        yield
    finally:
        choose(*before)


class ShapedRunner(DeviceRunner[Encode]):
    def __init__(
        self, load: Load, patch_size: int, device: torch.device, precision: str, token_budget: int
    ) -> None:
        super().__init__(device, precision, token_budget)
        self._load, self._patch_size = load, patch_size
        with self.running():
            self.encoder = self._load_encoder(self.precision)

    @property
    def details(self) -> dict[str, str | int]:
        return {
            "device": self._device_name,
            "precision": self.precision,
            "token_budget": self.token_budget,
        }

    def _load_encoder(self, precision: str) -> Encode:
        return self._load(self.device, hardware.PRECISIONS[precision])

    def _encode_batch(self, encoder: Encode, images: Sequence[np.ndarray]) -> Encoded:
        def work(pixels: Tensor) -> tuple[Tensor, Tensor]:
            return encoder(pixels), pixels

        by_grid = defaultdict(list)
        for place, image in enumerate(images):
            by_grid[grid_of(image, self._patch_size)].append(place)
        results: dict[int, np.ndarray] = {}
        seconds = 0.0
        for places in by_grid.values():
            pixels = torch.from_numpy(np.stack([images[place] for place in places]))
            batch, _, took = self._streams.run(work, pixels)
            results.update(zip(places, batch.numpy(), strict=True))
            seconds += took
        return Encoded([results[place] for place in range(len(images))], seconds=seconds)
