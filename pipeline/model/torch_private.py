"""Every private name of PyTorch's that we use. Each caller has a slower way without it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def has_onednn_linear() -> bool:
    names = "_reorder_linear_weight", "_linear_pointwise"
    return all(hasattr(torch.ops.mkldnn, name) for name in names)


def onednn_weight(weight: Tensor, usual_rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, usual_rows)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str = "") -> Tensor:
    """`gelu` is `F.gelu`'s `approximate`, or empty for no activation."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu" if gelu else "none", [], gelu)


def flash_attention(*arguments: Any) -> Tensor:
    """What `varlen_attn` runs when it does not pick cuDNN. It offers no way to ask for this."""
    return torch.ops.aten._flash_attention_forward(
        *arguments, dropout_p=0.0, is_causal=False, return_debug_mask=False
    )[0]


def mark_rows_dynamic(tensor: Tensor) -> None:
    torch._dynamo.mark_dynamic(tensor, 0)
