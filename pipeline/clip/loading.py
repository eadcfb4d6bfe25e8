"""Any CLIP model by its name, on the back end that its files call for."""

from __future__ import annotations

import os

from pipeline.clip.model import ClipModel
from pipeline.clip.openvino.model import read_export
from pipeline.clip.openvino.towers import Runtime
from pipeline.clip.pytorch import load_with_pytorch
from pipeline.clip.source import ClipSource, locate_clip


def load_clip(
    model: str | os.PathLike[str], *, device: str | None = None, precision: str = "auto"
) -> ClipModel:
    """Loads a folder, a URL, `[hf-hub:]ORG/NAME[/FOLDER][@REVISION]`, or open_clip's `NAME[:TAG]`.

    By default PyTorch uses a GPU in fp16 where there is one, and else the CPU in fp32. An OpenVINO
    export uses the CPU in fp32, with int8 products where its weights are int8.
    """
    return load_source(locate_clip(model), device, precision)


def load_source(
    source: ClipSource, device: str | None, precision: str = "auto", threads: int | None = None
) -> ClipModel:
    if source.kind == "openvino":
        return read_export(source, Runtime(device or "CPU", precision, threads))
    return load_with_pytorch(source, device, precision)
