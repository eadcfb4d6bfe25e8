"""Full attention within each image of a packed batch, by the fastest kernel that works.

Every kernel maps [tokens, 3, heads, dim] to [tokens, heads, dim], and scales by `dim ** -0.5`.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.model.failures import cause_of
from pipeline.model.packing import Packing, pack

log = logging.getLogger(__name__)

# On and off the kernels' tile sizes, with the smallest image there is.
_TRIAL_LENGTHS = (260, 1, 128, 128, 37)
_TRIAL_TOLERANCE = 0.05


@dataclass(frozen=True)
class Attention:
    name: str
    run: Callable[[Tensor, Packing], Tensor]
    steady: bool = False  # It builds a plan for each shape, and so wants few of them.


def _sdpa(qkv: Tensor, packing: Packing) -> Tensor:
    outputs = []
    parts = qkv.split([images * length for images, length in packing.runs])
    for part, run in zip(parts, packing.runs, strict=True):
        q, k, v = part.unflatten(0, run).permute(2, 0, 3, 1, 4)
        outputs.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _varlen_arguments(qkv: Tensor, packing: Packing) -> tuple[Any, ...]:
    """The seven arguments that all of these kernels start with, each under names of its own."""
    return *qkv.unbind(1), packing.offsets, packing.offsets, packing.longest, packing.longest


def _flash_3(qkv: Tensor, packing: Packing) -> Tensor:
    from flash_attn_interface import flash_attn_varlen_func

    result = flash_attn_varlen_func(*_varlen_arguments(qkv, packing))
    return result[0] if isinstance(result, tuple) else result  # Early builds add the log-sum-exp.


def _flash_2(qkv: Tensor, packing: Packing) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(*_varlen_arguments(qkv, packing))


def _torch_cudnn(qkv: Tensor, packing: Packing) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    result = varlen_attn(*_varlen_arguments(qkv, packing))
    assert isinstance(result, Tensor)
    return result


def _torch_flash(qkv: Tensor, packing: Packing) -> Tensor:
    # What `varlen_attn` runs when it does not pick cuDNN. It offers no way to ask for this.
    return torch.ops.aten._flash_attention_forward(
        *_varlen_arguments(qkv, packing), dropout_p=0.0, is_causal=False, return_debug_mask=False
    )[0]


FLASH_3 = Attention("flash-attn-3", _flash_3)
TORCH_CUDNN = Attention("torch-cudnn", _torch_cudnn, steady=True)
FLASH_2 = Attention("flash-attn-2", _flash_2)
TORCH_FLASH = Attention("torch-flash", _torch_flash)
SDPA = Attention("sdpa", _sdpa)


def choose_attention(device: torch.device, dtype: torch.dtype, heads: int, dim: int) -> Attention:
    """SHARDTOK_ATTENTION is the way round a kernel that takes the process down with it."""
    kernels = candidates(device, dtype)
    if name := os.environ.get("SHARDTOK_ATTENTION"):
        names = [kernel.name for kernel in (FLASH_3, TORCH_CUDNN, FLASH_2, TORCH_FLASH, SDPA)]
        if name not in names:
            raise UsageError(f"SHARDTOK_ATTENTION is {name!r}. Use one of {', '.join(names)}.")
        kernels = [kernel for kernel in kernels if kernel.name in names[names.index(name) :]]
    return next(working(kernels, device, dtype, heads, dim))


def candidates(device: torch.device, dtype: torch.dtype) -> list[Attention]:
    """The fastest first. The order is fixed and not timed, so that equal workers choose alike."""
    if device.type != "cuda" or dtype == torch.float32:
        return []
    generation = torch.cuda.get_device_capability(device)[0]
    # These are `varlen_attn`'s own conditions. Older PyTorch may plan anew for every call.
    picks_cudnn = (
        generation in (9, 10)
        and torch.version.hip is None
        and torch.__version__ >= "2.14"
        and (torch.backends.cudnn.version() or 0) >= 91800
    )
    available = {
        FLASH_3: generation == 9 and find_spec("flash_attn_interface"),
        TORCH_CUDNN: picks_cudnn,
        FLASH_2: generation >= 8 and find_spec("flash_attn"),
        TORCH_FLASH: generation >= 8,
    }
    return [kernel for kernel, is_there in available.items() if is_there]


def working(
    kernels: Sequence[Attention], device: torch.device, dtype: torch.dtype, heads: int, dim: int
) -> Iterator[Attention]:
    """Those of `kernels` that agree with SDPA in float32 on a small batch, and then SDPA."""
    for kernel in kernels:
        packing = pack(_TRIAL_LENGTHS, device, kernel.steady)
        shape = sum(_TRIAL_LENGTHS) + packing.filler, 3, heads, dim
        generator = torch.Generator(device).manual_seed(0)
        qkv = torch.randn(shape, generator=generator, device=device, dtype=dtype)
        try:
            distance = (kernel.run(qkv, packing) - _sdpa(qkv.float(), packing)).abs().max().item()
            if not distance < _TRIAL_TOLERANCE:
                raise ArithmeticError(f"its result is {distance:.2g} away from SDPA's")
        except Exception as error:  # Wheels built for another PyTorch fail in many ways.
            log.warning("The attention kernel %s is not used: %s", kernel.name, cause_of(error))
        else:
            yield kernel
    yield SDPA
