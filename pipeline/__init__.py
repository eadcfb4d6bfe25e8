"""shardtok turns WebDataset shards of images into discrete tokens.

The names in `__all__` are the public interface. They are imported on first use, so that importing
the package loads neither torch nor Ray.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "CaptionTokenizer": "training.captions",
    "ImagePreprocessor": "model.llada.tokenizer",
    "ImageTokenizer": "model.llada.tokenizer",
    "ImageTransform": "training.transforms",
    "Job": "job.options",
    "OpenVinoClip": "clip.openvino.model",
    "PairDataset": "training.pairs",
    "ShardtokError": "errors",
    "TokenDataset": "training.tokens",
    "export": "derive.export.api",
    "import_clip": "clip.importing.checkpoint",
    "load_clip": "clip.loading",
    "load_clip_weights": "clip.importing.checkpoint",
    "pack": "derive.pack.api",
    "plan": "tools.plan.forecast",
    "remove": "derive.remove",
    "run": "tokenize.task",
    "select": "derive.select.api",
    "status": "tools.status",
    "verify": "tools.verify.api",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
