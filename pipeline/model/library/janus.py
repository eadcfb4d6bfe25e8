"""Janus's tokenizer for generation. Its image processor belongs to its other encoder, SigLIP."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pipeline.model.config import Normalization
from pipeline.model.library.family import Family, Settings

if TYPE_CHECKING:
    from torch import Tensor


class Janus(Family):
    """DeepSeek's quantizer compares unit vectors. `transformers` leaves that out, so we add it."""

    name, class_name = "janus", "JanusVQVAE"
    kinds = "janus", "janus_vqgan"
    has_decoder = True

    def view(self, config: Settings, processor: Settings) -> str:
        return "square:384"

    def normalization(self, processor: Settings, name: str) -> Normalization:
        return self.pixels

    def prepare(self, model: Any) -> None:
        codebook = model.quantize.embedding.weight
        codebook.copy_(_unit(codebook))

    def quantize(self, model: Any, features: Tensor) -> Tensor:
        return super().quantize(model, _unit(features))

    def decode(self, model: Any, grid: Tensor) -> Tensor:
        # The class's own `decode` takes one shape of grid only.
        codes = model.quantize.embedding(grid).permute(0, 3, 1, 2)
        return model.decoder(model.post_quant_conv(codes))


def _unit(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=1, keepdim=True).clamp(min=1e-12)
