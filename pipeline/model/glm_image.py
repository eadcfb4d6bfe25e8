"""GLM-Image's tokenizer. It is LLaDA2.0-Uni's network, so it runs on the same engine."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from pipeline.model.config import PREPROCESSOR_FILE
from pipeline.model.llada.spec import LladaSpec
from pipeline.model.processor import PROCESSOR_FILE, read_processor, side_range
from pipeline.model.source import read_source
from pipeline.storage.folders import Folder, open_folder

MODEL_TYPE = "glm_image"
SUBFOLDER = "vision_language_encoder"


@dataclass(frozen=True)
class GlmImageSpec(LladaSpec):
    sides: str

    @property
    def default_view(self) -> str:
        return f"glm:{self.sides}"

    def describe(self) -> dict[str, Any]:
        return {"family": "glm-image", **super().describe()}


def locate_glm_image(folder: Folder) -> GlmImageSpec:
    """The processor's settings lie beside the weights, or in the repository's `processor/`."""
    if not (settings := read_processor(folder)):
        repository = re.sub(f"/{SUBFOLDER}/?$", "", folder.name)
        marks = PREPROCESSOR_FILE, PROCESSOR_FILE
        settings = read_processor(open_folder(repository, marks, subfolder="processor"))
    return GlmImageSpec(read_source(folder, settings), side_range(settings, 512, 2048))
