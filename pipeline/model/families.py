"""Which family of encoder a `--model` belongs to."""

from __future__ import annotations

from pipeline.errors import UsageError
from pipeline.model.llada.spec import LladaSpec
from pipeline.model.source import DEFAULT_MODEL, locate_model
from pipeline.model.spec import EncoderSpec

FAMILIES_WITH_DECODER = ("emu3", "janus", "vqmodel", "vae")


def locate_encoder(
    model: str | None, own_class: str | None = None, mean_only: bool = False
) -> EncoderSpec:
    """`model` is a folder, an fsspec URL, or a Hugging Face id with an optional `@revision`."""
    if own_class or mean_only:
        raise UsageError("--encoder and --latents are not available for this model.")
    return LladaSpec(locate_model(model or DEFAULT_MODEL))
