"""The two halves of a PyTorch network, on one device at one precision."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from pipeline.errors import UsageError

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Tower(nn.Module):
    """One half of a network as a module from one tensor to unit embeddings, so it can be traced."""

    def __init__(self, network: nn.Module, encode: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.network = network
        self.encode = encode

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(self.encode(inputs).float(), dim=-1)


class TorchTowers:
    """Weights stay in float32; a half precision applies to matrix inputs only."""

    def __init__(self, image: Tower, text: Tower, device: str | None, precision: str) -> None:
        self.device = _choose_device(device)
        on_cpu = self.device.type == "cpu"
        if precision == "auto":
            precision = "fp32" if on_cpu else "fp16"
        if precision not in PRECISIONS:
            raise UsageError(f"unknown precision {precision!r}. Choose auto, fp32, fp16 or bf16.")
        self.dtype = PRECISIONS[precision]
        self.image, self.text = image.eval().to(self.device), text.eval().to(self.device)
        self.batch_size = 8 if on_cpu else 64
        self.details: dict[str, str | int] = {
            "backend": "pytorch",
            "device": self.device.type,
            "precision": precision,
        }

    def embed_pixels(self, pixel_values: np.ndarray) -> np.ndarray:
        return self._run(self.image, pixel_values)

    def embed_ids(self, input_ids: np.ndarray) -> np.ndarray:
        return self._run(self.text, input_ids)

    @torch.inference_mode()
    def _run(self, tower: Tower, inputs: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(inputs).to(self.device)
        if self.dtype == torch.float32:
            return tower(batch).cpu().numpy()
        with torch.autocast(self.device.type, self.dtype):
            embeddings = tower(batch)
        overflowed = ~embeddings.isfinite().all(dim=1)
        if overflowed.any():
            embeddings[overflowed] = tower(batch[overflowed])
        return embeddings.cpu().numpy()


def _choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name.lower()).device
    except (AssertionError, RuntimeError) as error:
        raise UsageError(f"PyTorch cannot use the device {name!r} here: {error}") from error
