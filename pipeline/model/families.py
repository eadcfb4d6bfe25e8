"""Which family of encoder a `--model` belongs to."""

from __future__ import annotations

from pipeline.model.llada.spec import LladaSpec
from pipeline.model.source import locate_model
from pipeline.model.spec import EncoderSpec


def locate_encoder(model: str) -> EncoderSpec:
    """`model` is a folder, an fsspec URL, or a Hugging Face id with an optional `@revision`."""
    return LladaSpec(locate_model(model))
