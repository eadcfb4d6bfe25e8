"""Full attention within each image of a packed batch, by the fastest kernel that works.

Every kernel maps [tokens, 3, heads, dim] to [tokens, heads, dim], and scales by `dim ** -0.5`.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.model.failures import cause_of
from pipeline.model.torch_private import flash_attention

log = logging.getLogger(__name__)

# On and off the kernels' tile sizes, with the smallest image there is.
_TRIAL_LENGTHS = (260, 1, 128, 128, 37)
_TRIAL_TOLERANCE = 0.05
_STATIC_TOKENS = 512
_STATIC_IMAGES = 16
_WORTH_A_PLAN = 16384  # Tokens.
_TRITON_DIMS = (32, 48, 64, 80, 96, 128)  # Sums of two powers of two.


@dataclass(frozen=True)
class Boundaries:
    """Where the images of a packed batch begin and end."""

    runs: tuple[tuple[int, int], ...]  # (images, tokens in each), for neighbours of one length.
    offsets: Tensor  # int32 [images + 1], on the device.
    longest: int  # No image is longer.
    filler: int  # Tokens after the last image, which attend only to each other.


def find_boundaries(
    lengths: Sequence[int], device: torch.device, static_shapes: bool = False
) -> Boundaries:
    """`static_shapes` rounds up the tokens, the images and the longest, so few shapes occur."""
    filler = -sum(lengths) % _STATIC_TOKENS if static_shapes else 0
    filled = [*lengths, filler] if filler else lengths
    runs = tuple((len(list(run)), length) for length, run in groupby(filled))
    bounds, longest = [0, *accumulate(filled)], max(filled)
    if static_shapes:
        slots = max(_STATIC_IMAGES, 1 << len(lengths).bit_length())
        bounds += bounds[-1:] * (slots - len(filled))
        longest += -longest % _STATIC_TOKENS
    offsets = torch.tensor(bounds, dtype=torch.int32, device="cpu")
    return Boundaries(runs, offsets.to(device, non_blocking=True), longest, filler)


@dataclass(frozen=True)
class Attention:
    name: str
    run: Callable[[Tensor, Boundaries], Tensor]
    static_shapes: bool = False  # It builds a plan for each shape, and so wants few of them.


def _sdpa(qkv: Tensor, bounds: Boundaries) -> Tensor:
    outputs = []
    parts = qkv.split([images * length for images, length in bounds.runs])
    for part, run in zip(parts, bounds.runs, strict=True):
        q, k, v = part.unflatten(0, run).permute(2, 0, 3, 1, 4)
        outputs.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _varlen_arguments(qkv: Tensor, bounds: Boundaries) -> tuple[Any, ...]:
    """The seven arguments that all of these kernels start with, each under names of its own."""
    return *qkv.unbind(1), bounds.offsets, bounds.offsets, bounds.longest, bounds.longest


def _flash_3(qkv: Tensor, bounds: Boundaries) -> Tensor:
    from flash_attn_interface import flash_attn_varlen_func

    result = flash_attn_varlen_func(*_varlen_arguments(qkv, bounds))
    return result[0] if isinstance(result, tuple) else result  # Early builds add the log-sum-exp.


def _flash_2(qkv: Tensor, bounds: Boundaries) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(*_varlen_arguments(qkv, bounds))


def _torch_cudnn(qkv: Tensor, bounds: Boundaries) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    result = varlen_attn(*_varlen_arguments(qkv, bounds))
    assert isinstance(result, Tensor)
    return result


def _torch_flash(qkv: Tensor, bounds: Boundaries) -> Tensor:
    return flash_attention(*_varlen_arguments(qkv, bounds))


def _sdpa_cudnn(qkv: Tensor, bounds: Boundaries) -> Tensor:
    """Before torch 2.14 only SDPA reaches cuDNN, which plans anew for each shape of batch."""
    uniform = len(bounds.runs) == 1 and len(qkv) >= _WORTH_A_PLAN
    return (_sdpa if uniform else _torch_flash)(qkv, bounds)


def _triton(qkv: Tensor, bounds: Boundaries) -> Tensor:
    from pipeline.model.llada.kernels.attention import attend

    return attend(qkv, bounds.offsets, bounds.longest)


FLASH_3 = Attention("flash-attn-3", _flash_3)
TORCH_CUDNN = Attention("torch-cudnn", _torch_cudnn, static_shapes=True)
SDPA_CUDNN = Attention("sdpa-cudnn", _sdpa_cudnn)
TRITON = Attention("triton", _triton)
FLASH_2 = Attention("flash-attn-2", _flash_2)
TORCH_FLASH = Attention("torch-flash", _torch_flash)
SDPA = Attention("sdpa", _sdpa)
KERNELS = FLASH_3, TORCH_CUDNN, SDPA_CUDNN, FLASH_2, TORCH_FLASH, TRITON, SDPA


def choose_attention(device: torch.device, dtype: torch.dtype, heads: int, dim: int) -> Attention:
    """SHARDTOK_ATTENTION is the way round a kernel that takes the process down with it."""
    kernels = candidates(device, dtype, dim)
    if name := os.environ.get("SHARDTOK_ATTENTION"):
        names = [kernel.name for kernel in KERNELS]
        if name not in names:
            raise UsageError(f"SHARDTOK_ATTENTION is {name!r}. Use one of {', '.join(names)}.")
        kernels = [kernel for kernel in kernels if kernel.name in names[names.index(name) :]]
    return next(working(kernels, device, dtype, heads, dim))


def candidates(device: torch.device, dtype: torch.dtype, dim: int) -> list[Attention]:
    """The fastest first. The order is fixed and not timed, so that equal workers choose alike."""
    if device.type != "cuda" or dtype == torch.float32:
        return []
    generation = torch.cuda.get_device_capability(device)[0]
    # These are PyTorch's own conditions for preferring cuDNN.
    suits_cudnn = generation in (9, 10) and torch.version.hip is None
    cudnn = (suits_cudnn and torch.backends.cudnn.version()) or 0
    varlen_picks_cudnn = cudnn >= 91800 and torch.__version__ >= "2.14"
    available = {
        FLASH_3: generation == 9 and find_spec("flash_attn_interface"),
        TORCH_CUDNN: varlen_picks_cudnn,
        SDPA_CUDNN: cudnn > 91500 and not varlen_picks_cudnn,
        FLASH_2: generation >= 8 and find_spec("flash_attn"),
        TORCH_FLASH: generation >= 8,
        TRITON: generation == 9 and dim in _TRITON_DIMS and find_spec("triton"),
    }
    return [kernel for kernel in KERNELS if available.get(kernel)]


def working(
    kernels: Sequence[Attention], device: torch.device, dtype: torch.dtype, heads: int, dim: int
) -> Iterator[Attention]:
    """Those of `kernels` that agree with SDPA in float32 on a small batch, and then SDPA."""
    for kernel in kernels:
        bounds = find_boundaries(_TRIAL_LENGTHS, device, kernel.static_shapes)
        shape = sum(_TRIAL_LENGTHS) + bounds.filler, 3, heads, dim
        generator = torch.Generator(device).manual_seed(0)
        qkv = torch.randn(shape, generator=generator, device=device, dtype=dtype)
        try:
            distance = (kernel.run(qkv, bounds) - _sdpa(qkv.float(), bounds)).abs().max().item()
            if not distance < _TRIAL_TOLERANCE:
                raise ArithmeticError(f"its result is {distance:.2g} away from SDPA's")
        except Exception as error:  # Wheels built for another PyTorch fail in many ways.
            log.warning("The attention kernel %s is not used: %s", kernel.name, cause_of(error))
        else:
            yield kernel
    yield SDPA
