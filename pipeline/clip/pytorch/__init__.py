"""The PyTorch back end of the CLIP interface, for networks of transformers and open_clip."""

from __future__ import annotations

from pipeline.clip.model import ClipModel
from pipeline.clip.source import ClipSource


def load_with_pytorch(source: ClipSource, device: str | None, precision: str) -> ClipModel:
    """Imports only the library whose layout the source has."""
    if source.kind == "transformers":
        from pipeline.clip.pytorch.from_transformers import load
    else:
        from pipeline.clip.pytorch.from_open_clip import load

    with source.explained():
        return load(source, device, precision)
