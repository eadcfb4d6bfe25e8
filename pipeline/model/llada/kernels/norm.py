"""Layer normalisation of the float32 residual stream, written in a half type in the same pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn


def layer_norm(x: Tensor, norm: nn.LayerNorm, dtype: torch.dtype) -> Tensor:
    out, width = torch.empty_like(x, dtype=dtype), x.shape[1]
    padded = triton.next_power_of_2(width)
    norm_kernel[(len(x),)](x, norm.weight, norm.bias, out, norm.eps, width, padded)
    return out


@triton.jit
def norm_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside, start = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH
    row = tl.load(x + start + columns, inside, 0.0)
    row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)
    row = row * tl.load(gain + columns, inside) + tl.load(shift + columns, inside)
    tl.store(out + start + columns, row, inside)
