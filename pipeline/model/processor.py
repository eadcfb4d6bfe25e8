"""The settings of a checkpoint's image processor, as `transformers` saves them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from pipeline.errors import UsageError
from pipeline.model.config import PREPROCESSOR_FILE
from pipeline.storage.folders import Folder, read_json

PROCESSOR_FILE = "processor_config.json"


def read_processor(folder: Folder) -> dict[str, Any]:
    """Empty if the folder has none. A whole processor's file wins, as it does in the library."""
    if PROCESSOR_FILE in folder.files:
        settings = read_json(folder, PROCESSOR_FILE).get("image_processor")
        if isinstance(settings, dict):
            return settings
    return read_json(folder, PREPROCESSOR_FILE) if PREPROCESSOR_FILE in folder.files else {}


def side_range(settings: Mapping[str, Any], least: int, most: int) -> str:
    """`LEAST-MOST` for a view, from the processor's bounds on the area or else from these sides."""
    least = _side(settings, "min_pixels", "shortest_edge") or least
    most = _side(settings, "max_pixels", "longest_edge") or most
    return f"{min(least, most)}-{most}"


def _side(settings: Mapping[str, Any], key: str, other_spelling: str) -> int | None:
    size = settings["size"] if isinstance(settings.get("size"), dict) else {}
    area = settings.get(key) or size.get(key) or size.get(other_spelling)
    if area is not None and (type(area) is not int or area < 1):
        raise UsageError(
            f"The model's image processor has {key} = {area!r}, which must be a whole number "
            "above zero. Correct its file, or choose another model."
        )
    return area and round(math.sqrt(area))
