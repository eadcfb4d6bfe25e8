"""The encoder's layers on our Triton kernels, which pass over memory less often than PyTorch's.

The kernels are imported on use, since Triton is only installed with PyTorch's GPU builds.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pipeline.model.failures import cause_of, is_out_of_memory
from pipeline.model.llada.linear import ACTIVATIONS

if TYPE_CHECKING:
    from pipeline.model.llada.encoder import Block, Encoder

log = logging.getLogger(__name__)

FASTER_ON: tuple[int, ...] = ()
"""The generations of GPU on which `make bench-gpu` has shown them to beat compiled PyTorch."""

_TRIAL_GRIDS = [(9, 15), (1, 1), (8, 16)]
_TRIAL_TOLERANCE = 0.02


def is_faster(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or torch.version.hip or dtype == torch.float32:
        return False
    return torch.cuda.get_device_capability(device)[0] in FASTER_ON


def fuse(encoder: Encoder) -> None:
    """Switches `encoder` to the kernels, if they agree with PyTorch on a small batch."""
    config, device = encoder.config, encoder.device
    shape = sum(rows * columns for rows, columns in _TRIAL_GRIDS), 3 * config.patch_size**2
    pixels = torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device)
    wanted = encoder(pixels, _TRIAL_GRIDS)
    try:
        encoder.fused = FusedLayers(encoder)
        error = (encoder(pixels, _TRIAL_GRIDS) - wanted).norm() / wanted.norm()
        if wanted.isfinite().all() and not error < _TRIAL_TOLERANCE:
            raise ArithmeticError(f"their result is {error:.1%} away from PyTorch's")
    except Exception as error:  # Triton needs a C compiler and Python's headers, among others.
        encoder.fused = None
        if is_out_of_memory(error):
            raise
        log.warning("The fused kernels are not used: %s", cause_of(error))


class FusedLayers:
    """Each method adds its layers' result to the residual stream `x`, in place."""

    def __init__(self, encoder: Encoder) -> None:
        from pipeline.model.llada.kernels import linear, norm

        if encoder.dtype == torch.float32:
            raise ValueError("they are for fp16 and bf16")
        self._linear, self._add_linear, self._norm = (
            linear.linear,
            linear.add_linear,
            norm.layer_norm,
        )
        self._dtype, self._patch_bias = encoder.dtype, encoder.patch_bias
        high, low = self._split(encoder.patch_weight)
        self._patch_weight = torch.cat([low, high, high], 1)

    def add_patches(self, x: Tensor, pixels: Tensor) -> None:
        """Three products of rounded parts and their remainders do the work of one in float32."""
        high, low = self._split(pixels)
        self._add_linear(x, torch.cat([high, low, high], 1), self._patch_weight, self._patch_bias)

    def add_block(self, x: Tensor, block: Block, attend: Callable[[Tensor], Tensor]) -> None:
        qkv = self._linear(
            self._norm(x, block.norm1, self._dtype), block.qkv.weight, block.qkv.bias
        )
        self._add_linear(x, attend(qkv), block.proj.weight, block.proj.bias)
        normed, gelu = self._norm(x, block.norm2, self._dtype), block.activation == "gelu"
        wide = self._linear(normed, block.fc1.weight, block.fc1.bias, gelu)
        wide = wide if gelu else ACTIVATIONS[block.activation](wide)
        self._add_linear(x, wide, block.fc2.weight, block.fc2.bias)

    def _split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        high = values.to(self._dtype)
        return high, torch.sub(values, high, out=torch.empty_like(high))
