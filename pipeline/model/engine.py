"""The loaded model on its device: pixels in, ids out."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import DeviceError, ShardError, UsageError
from pipeline.model import hardware
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.model.compiling import CompiledHalves
from pipeline.model.config import QUANTIZER_PREFIX
from pipeline.model.encoder import Encoder
from pipeline.model.failures import cause_of, is_out_of_memory
from pipeline.model.fused import fuse, is_faster
from pipeline.model.patches import Normalizer, cut_patches
from pipeline.model.quantizer import NOT_FINITE, Quantizer
from pipeline.model.source import ModelSource
from pipeline.model.spec import Encoded
from pipeline.model.streams import CudaStreams, HostStreams

log = logging.getLogger(__name__)

# On a GPU float32 is over ten times slower, so this share already costs a tenth of the speed.
_FREQUENT_SHARE = 0.01
_FEW_IMAGES = 4


class Engine:
    """Safe for several threads. It changes none of PyTorch's global settings."""

    def __init__(
        self,
        source: ModelSource,
        *,
        device: str | torch.device | None = None,
        precision: str = "auto",
        token_budget: int | None = None,
        digest: str | None = None,
        compile: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        """`fused` is the default where it is faster, and `compile` on any other GPU."""
        if token_budget is not None and token_budget < 1:
            raise UsageError(f"The token budget is {token_budget}, but must be at least 1.")
        self.config = source.config
        self.device = hardware.choose_device(device)
        self.precision = hardware.choose_precision(precision, self.device)
        self.token_budget = token_budget or hardware.default_token_budget(self.device)
        self.lock = threading.Lock()
        self._warned: set[str] = set()
        on_gpu = self.device.type == "cuda"
        self._device_name = hardware.device_name(self.device)
        self._streams: HostStreams | CudaStreams = HostStreams(self.lock)
        if on_gpu:
            with self.running():  # The first use of the device, where a broken one shows.
                self._streams = CudaStreams(self.lock, self.device)
        self._checkpoint = open_checkpoint(source, digest)
        self._wide_encoder: Encoder | None = None
        self._compiled: CompiledHalves | None = None
        self._counting = threading.Lock()
        self._images = self._widened = 0
        self._advised = False
        with self.running():
            # First, so that what folding needs for a moment is free before the blocks arrive.
            fp16_shortlist = on_gpu and self.precision != "fp32"
            self.quantizer = load_quantizer(self._checkpoint, self.device, fp16_shortlist)
            self.normalize = Normalizer(self.config.normalization, self.device)
            compile = on_gpu if compile is None else compile
            if fused is None:
                fused = is_faster(self.device, hardware.PRECISIONS[self.precision])
            self.encoder = self._load_encoder(self.precision, plain_weights=compile or fused)
            if fused:
                fuse(self.encoder)
            if compile and not self.encoder.fused:
                self._compiled = CompiledHalves(self.encoder, self.token_budget)
        log.info(
            "Loaded %s: %s", source.name, ", ".join(f"{k} {v}" for k, v in self.details.items())
        )

    @property
    def details(self) -> dict[str, str | int]:
        """What is really in use now."""
        return {
            "device": self._device_name,
            "precision": self.precision,
            "attention": self.encoder.attention.name,
            "fused": self.encoder.fused is not None,
            "compiled": bool(self._compiled and self._compiled.active),
            "token_budget": self.token_budget,
        }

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

    def wide_encoder(self) -> Encoder:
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

    def _encode_fitting(self, encoder: Encoder, images: Sequence[np.ndarray]) -> Encoded:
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

    def _encode_batch(self, encoder: Encoder, images: Sequence[np.ndarray]) -> Encoded:
        patches, grids = cut_patches(images, self.config.patch_size)

        def work(patches: Tensor) -> tuple[Tensor, Tensor]:
            features = encoder(self.normalize(patches), grids)
            return self.quantizer.propose(features), features

        proposed, features, seconds = self._streams.run(work, patches)
        with self._streams.side():
            flat = self.quantizer.settle(proposed, features).numpy()
        parts = np.split(flat, list(accumulate(rows * columns for rows, columns in grids[:-1])))
        ids = [part.reshape(grid).copy() for part, grid in zip(parts, grids, strict=True)]
        return Encoded(ids, seconds=seconds)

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

    def _load_encoder(self, precision: str, plain_weights: bool = False) -> Encoder:
        load = partial(self._checkpoint.load, device=self.device)
        dtype = hardware.PRECISIONS[precision]
        return Encoder(self.config, load, self.device, dtype, plain_weights)


def load_quantizer(checkpoint: Checkpoint, device: torch.device, fp16_shortlist: bool) -> Quantizer:
    codebook, weight, bias = (
        checkpoint.load(QUANTIZER_PREFIX + key, torch.float32, device)
        for key in ("quantize.embedding.weight", "quant_conv.weight", "quant_conv.bias")
    )
    return Quantizer(codebook, weight.flatten(1), bias, fp16_shortlist)


def _not_finite(ids: np.ndarray) -> bool:
    return bool((ids == NOT_FINITE).any())
