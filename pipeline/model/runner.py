"""Runs any PyTorch encoder on its device, and recovers from overflow and from lack of memory."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import numpy as np
import torch

from pipeline.errors import DeviceError, ShardError, UsageError
from pipeline.model import hardware
from pipeline.model.failures import cause_of, is_out_of_memory
from pipeline.model.spec import NOT_FINITE, Encoded
from pipeline.model.streams import CudaStreams, HostStreams

log = logging.getLogger(__name__)

Network = TypeVar("Network")

# On a GPU float32 is over ten times slower, so this share already costs a tenth of the speed.
_FREQUENT_SHARE = 0.01
_FEW_IMAGES = 4


class DeviceRunner(ABC, Generic[Network]):
    """Safe for several threads. A subclass sets `encoder` to the network in `precision`."""

    encoder: Network

    def __init__(self, device: torch.device, precision: str, token_budget: int) -> None:
        if token_budget < 1:
            raise UsageError(f"The token budget is {token_budget}, but must be at least 1.")
        self.device, self.token_budget = device, token_budget
        self.precision = hardware.choose_precision(precision, device)
        self.lock = threading.Lock()
        self._warned: set[str] = set()
        self._device_name = hardware.device_name(device)
        self._streams: HostStreams | CudaStreams = HostStreams(self.lock)
        if device.type == "cuda":
            with self.running():  # The first use of the device, where a broken one shows.
                self._streams = CudaStreams(self.lock, device)
        self._wide_encoder: Network | None = None
        self._counting = threading.Lock()
        self._images = self._widened = 0
        self._advised = False

    @abstractmethod
    def _load_encoder(self, precision: str) -> Network: ...

    @abstractmethod
    def _encode_batch(self, encoder: Network, images: Sequence[np.ndarray]) -> Encoded:
        """An image that overflowed has NOT_FINITE among its ids, or NaN or infinite latents."""

    def encode_pixels(self, images: Sequence[np.ndarray]) -> Encoded:
        """Runs uint8 [height, width, 3] images as one batch. The same batch gives the same ids."""
        if not len(images):
            return Encoded([])
        with self._counting:
            self._images += len(images)
        with self.running():
            first = self._encode_fitting(self.encoder, images)
            overflowed = [index for index, ids in enumerate(first.ids) if _not_finite(ids)]
            if not overflowed:
                return first
            again = self.encode_in_float32([images[index] for index in overflowed])
        if any(map(_not_finite, again.ids)):
            raise ShardError(
                "not_finite",
                "An image's features are not finite even in float32. Check the model's weights",
            )
        self._advise_on_overflow(len(overflowed))
        mended = dict(zip(overflowed, again.ids, strict=True))
        ids = [mended.get(index, ids) for index, ids in enumerate(first.ids)]
        return Encoded(ids, len(mended), first.splits + again.splits, first.seconds + again.seconds)

    def encode_in_float32(self, images: Sequence[np.ndarray]) -> Encoded:
        with self.running():
            return self._encode_fitting(self.wide_encoder(), images)

    def wide_encoder(self) -> Network:
        """The encoder in float32, from the file's own weights. It is loaded on first need."""
        if self.precision == "fp32":
            return self.encoder
        with self.lock:
            if self._wide_encoder is None:
                log.info("Loading float32 weights beside those in %s", self.precision)
                self._wide_encoder = self._load_encoder("fp32")
            return self._wide_encoder

    @contextmanager
    def running(self) -> Iterator[None]:
        """Shuts out the calling thread's autograd, autocast and stream, and names failures."""
        for setting in hardware.lossy_settings(self.device) - self._warned:
            self._warned.add(setting)
            log.warning(
                "This program has set %s, which lowers the precision of the tokenizer's matrix "
                "multiplications and changes some ids. Undo it while encoding.",
                setting,
            )
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(self.device.type, enabled=False),
                self._streams.compute(),
            ):
                yield
        except RuntimeError as error:
            cause = cause_of(error)
            if is_out_of_memory(error):
                raise MemoryError(f"The model does not fit {self._device_name}: {cause}") from error
            if self.device.type == "cuda" or isinstance(error, torch.AcceleratorError):
                raise DeviceError(f"{self._device_name} failed: {cause}") from error
            raise

    def _encode_fitting(self, encoder: Network, images: Sequence[np.ndarray]) -> Encoded:
        try:
            return self._encode_batch(encoder, images)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Only outside the handler are the failed attempt's tensors free.
        if len(images) == 1:
            height, width, _ = images[0].shape
            raise MemoryError(
                f"One image of {width}×{height} pixels does not fit the memory of "
                f"{self._device_name}. Choose a smaller view, or fewer workers for each device."
            )
        middle = len(images) // 2
        a, b = (self._encode_fitting(encoder, part) for part in (images[:middle], images[middle:]))
        return Encoded(a.ids + b.ids, 0, a.splits + b.splits + 1, a.seconds + b.seconds)

    def _advise_on_overflow(self, widened: int) -> None:
        with self._counting:
            self._widened += widened
            frequent = self._widened >= max(_FEW_IMAGES, _FREQUENT_SHARE * self._images)
            if frequent and not self._advised:
                self._advised = True
                log.warning(
                    "%d of %d images overflowed %s and were computed again in float32, which is "
                    "slow. Pass --precision %s.",
                    self._widened,
                    self._images,
                    self.precision,
                    "bf16" if self.precision == "fp16" else "fp32",
                )


def _not_finite(ids: np.ndarray) -> bool:
    return bool((~np.isfinite(ids) if ids.dtype.kind == "f" else ids == NOT_FINITE).any())
