"""open_clip's names for its pretrained models, such as `ViT-B-32:laion2b_s34b_b79k`."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any

from pipeline.errors import UsageError

PREPROCESS_KEYS = ("mean", "std", "interpolation", "resize_mode", "fill_color")


@dataclass(frozen=True)
class Pretrained:
    """`file` is empty where the weights have open_clip's usual name."""

    repository: str
    file: str
    config: dict[str, Any]


def look_up(name: str) -> Pretrained:
    architecture, _, tag = name.partition(":")
    registry = _registry()
    if architecture not in registry:
        near = get_close_matches(architecture, registry, 1)
        raise UsageError(
            f"the CLIP model {name} is no folder, no hub id (ORG/NAME) and no pretrained open_clip "
            f"model (NAME:TAG).{f' Did you mean {near[0]}?' if near else ''}"
        )
    model, tags = registry[architecture]["model"], registry[architecture]["tags"]
    if not tag and len(tags) == 1:
        [tag] = tags
    entry = tags.get(tag.lower().replace("-", "_"))
    if entry is None:
        raise UsageError(
            f"{name} does not say which weights to use. "
            f"Write {architecture}:TAG, with one of {', '.join(tags)}."
        )
    repository, _, file = entry["hf_hub"].rpartition("/")
    # open_clip only warns when weights that were trained with QuickGELU meet a plain GELU.
    model = {**model, "quick_gelu": True} if entry.get("quick_gelu") else model
    preprocess = {key: entry[key] for key in PREPROCESS_KEYS if key in entry}
    return Pretrained(repository, file, {"model_cfg": model, "preprocess_cfg": preprocess})


@cache
def _registry() -> dict[str, Any]:
    if "open_clip" in sys.modules:
        return _read_registry()
    # Importing open_clip imports torch, which the driver must not hold.
    child = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True)
    if child.returncode:
        raise UsageError(f"open_clip cannot be imported: {child.stderr.strip()[-500:]}")
    return json.loads(child.stdout.splitlines()[-1])


def _read_registry() -> dict[str, Any]:
    import open_clip

    registry: dict[str, Any] = {}
    for architecture, tag in open_clip.list_pretrained():
        model = open_clip.get_model_config(architecture)
        entry = open_clip.get_pretrained_cfg(architecture, tag)
        if model and entry.get("hf_hub"):
            registry.setdefault(architecture, {"model": model, "tags": {}})["tags"][tag] = entry
    return registry


if __name__ == "__main__":
    print(json.dumps(_read_registry()))
