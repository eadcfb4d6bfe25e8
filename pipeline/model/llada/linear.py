"""A linear layer and its activation, by the fastest routine that the device has."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.model.torch_private import has_onednn_linear, onednn_linear, onednn_weight

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}
# oneDNN has both forms as epilogues. cuBLAS has only the tanh form, which would change ids.
_GELU_FORMS = {"gelu": "none", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}
# oneDNN builds code for each new number of rows, which small layers do not earn back.
_ONEDNN_LEAST_WEIGHTS = 1 << 18
_USUAL_ROWS = 1024


def arrange(weight: Tensor) -> Tensor:
    """The weight as `linear` takes it fastest. Nothing else can use the result.

    PyTorch sends float32 to MKL, which gives an AMD processor two thirds of oneDNN's rate.
    """
    suits_onednn = (
        weight.is_cpu
        and weight.dtype in (torch.float32, torch.bfloat16)
        and weight.numel() >= _ONEDNN_LEAST_WEIGHTS
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and has_onednn_linear()
    )
    return onednn_weight(weight, _USUAL_ROWS) if suits_onednn else weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
    if not weight.is_mkldnn:
        return ACTIVATIONS[activation](F.linear(x, weight, bias))
    if activation in _GELU_FORMS:
        return onednn_linear(x, weight, bias, _GELU_FORMS[activation])
    return ACTIVATIONS[activation](onednn_linear(x, weight, bias))


class Linear(nn.Linear):
    def forward(self, x: Tensor, activation: str | None = None) -> Tensor:
        return linear(x, self.weight, self.bias, activation)
