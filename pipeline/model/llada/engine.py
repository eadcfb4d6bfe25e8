"""LLaDA2.0-Uni's or GLM-Image's tokenizer on its device: pixels in, ids out."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from pipeline.model import hardware
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.model.config import QUANTIZER_PREFIX
from pipeline.model.llada.compiling import CompiledHalves
from pipeline.model.llada.encoder import Encoder
from pipeline.model.llada.fused import fuse, is_faster
from pipeline.model.llada.quantizer import Quantizer
from pipeline.model.patches import Normalizer, cut_patches
from pipeline.model.runner import DeviceRunner
from pipeline.model.source import ModelSource
from pipeline.model.spec import Encoded

log = logging.getLogger(__name__)


class Engine(DeviceRunner[Encoder]):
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
        chosen = hardware.choose_device(device)
        if token_budget is None:
            token_budget = hardware.default_token_budget(chosen, source.config.hidden_size)
        super().__init__(chosen, precision, token_budget)
        self.config, on_gpu = source.config, chosen.type == "cuda"
        self._checkpoint = open_checkpoint(source, digest)
        self._compiled: CompiledHalves | None = None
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
