"""Chameleon's tokenizer, which Anole and Lumina-mGPT share. The library has no decoder for it."""

from __future__ import annotations

from pipeline.model.config import Normalization
from pipeline.model.library.family import Family, Settings


class Chameleon(Family):
    name, class_name = "chameleon", "ChameleonVQVAE"
    kinds = "chameleon", "chameleon_vqgan"
    pixels = Normalization(0.0078, (1.0, 1.0, 1.0), (1.0, 1.0, 1.0))

    def view(self, config: Settings, processor: Settings) -> str:
        size = processor.get("size")
        return f"lanczos:{size.get('shortest_edge', 512) if isinstance(size, dict) else 512}"
