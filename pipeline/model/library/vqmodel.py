"""The `VQModel` of `diffusers`, which aMUSEd and Lumina-DiMOO use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pipeline.model.config import Normalization
from pipeline.model.library.family import Family, Settings

if TYPE_CHECKING:
    from torch import Tensor


class VQModel(Family):
    name, library, class_name = "vqmodel", "diffusers", "VQModel"
    kinds = ("VQModel",)
    has_decoder = True
    # Both models give it pixels from 0 to 1, which its configuration does not say.
    pixels = Normalization(1 / 255, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0))

    def view(self, config: Settings, processor: Settings) -> str:
        return "square:512"

    def features(self, model: Any, pixels: Tensor) -> Tensor:
        return model.encode(pixels).latents

    def quantize(self, model: Any, features: Tensor) -> Tensor:
        return model.quantize(features)[2][2]

    def decode(self, model: Any, grid: Tensor) -> Tensor:
        return model.decode(model.quantize.embedding(grid).permute(0, 3, 1, 2)).sample
