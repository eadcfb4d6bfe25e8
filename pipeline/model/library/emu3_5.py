"""Emu3.5's tokenizer, as Apertus 1.5 ships it: without a decoder."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pipeline.model.library.family import Family, Settings
from pipeline.model.processor import side_range

if TYPE_CHECKING:
    from torch import Tensor


class Emu3p5(Family):
    name, class_name = "emu3.5", "Apertus1p5VisionTokenizerModel"
    kinds = "apertus1p5", "apertus1p5_vision_tokenizer"
    section = "vision_config"
    prefixes = "model.vision_tokenizer.", "vision_tokenizer."

    def view(self, config: Settings, processor: Settings) -> str:
        return f"area:{side_range(processor, 128, 1400)}"

    def quantize(self, model: Any, features: Tensor) -> Tensor:
        return model.quantize(features)
