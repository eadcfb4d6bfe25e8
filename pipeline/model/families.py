"""Which family of encoder a `--model` belongs to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.errors import UsageError
from pipeline.model import glm_image, source
from pipeline.model.config import CONFIG_FILE, PREPROCESSOR_FILE
from pipeline.model.custom import locate_custom
from pipeline.model.library import chameleon, emu3, emu3_5, janus, vae, vqmodel
from pipeline.model.library.family import WEIGHT_NAMES
from pipeline.model.library.spec import locate_in_library
from pipeline.model.llada.spec import LladaSpec
from pipeline.model.processor import PROCESSOR_FILE
from pipeline.model.spec import EncoderSpec
from pipeline.storage.folders import Folder, open_folder, read_json

LIBRARY_FAMILIES = (
    emu3_5.Emu3p5(),
    emu3.Emu3(),
    chameleon.Chameleon(),
    janus.Janus(),
    vqmodel.VQModel(),
    vae.AutoencoderKL(),
    vae.Flux2(),
    vae.QwenImage(),
    vae.AutoencoderDC(),
)
FAMILIES_WITH_DECODER = frozenset(each.name for each in LIBRARY_FAMILIES if each.has_decoder)
SUBFOLDERS = source.SUBFOLDER, glm_image.SUBFOLDER, "vqvae", "vae"
"""Where repositories keep their encoder. GLM-Image's has a VAE too, so the order matters."""
_USUAL_FILES = (
    source.WEIGHTS_FILE,
    PROCESSOR_FILE,
    *(f"{name}.safetensors" for name in WEIGHT_NAMES.values()),
)


def locate_encoder(
    model: str | None, own_class: str | None = None, mean_only: bool = False
) -> EncoderSpec:
    """`model` is a folder, an fsspec URL, or a Hugging Face id with an optional `@revision`."""
    spec: EncoderSpec
    if own_class:
        spec = locate_custom(own_class, model, mean_only)
    else:
        spec = _recognise(source.DEFAULT_MODEL if model is None else model, mean_only)
    if mean_only and spec.codebook_size is not None:
        raise UsageError(f"--latents is for a VAE, but {spec.name} gives ids. Leave it out.")
    return spec


def _recognise(model: str, mean_only: bool) -> EncoderSpec:
    marks = CONFIG_FILE, PREPROCESSOR_FILE
    folder = open_folder(model, marks, subfolder=SUBFOLDERS, usual_files=_USUAL_FILES)
    config = read_json(folder, CONFIG_FILE)
    kind = config.get("_class_name") or config.get("model_type")
    for family in LIBRARY_FAMILIES:
        if kind in family.kinds:
            return locate_in_library(family, folder, config, mean_only)
    # LLaDA2.0-Uni's tokenizer comes from GLM-Image's, and its configuration may still say so.
    if kind == glm_image.MODEL_TYPE and source.WEIGHTS_FILE not in folder.files:
        return glm_image.locate_glm_image(folder)
    if _looks_like_llada(folder, config):
        return LladaSpec(source.read_source(folder))
    classes = ", ".join(each.class_name for each in LIBRARY_FAMILIES if each.library == "diffusers")
    found = f"describes a {kind!r}" if kind else "has no model_type"
    raise UsageError(
        f"The model {folder.name} is of no known family: its {CONFIG_FILE} {found}. The families "
        "are LLaDA2.0-Uni, GLM-Image, Emu3.5 (Apertus), Emu3, Chameleon and Janus in the layout "
        f"of transformers, and {classes} of diffusers. Run any other with --encoder MODULE:CLASS."
    )


def _looks_like_llada(folder: Folder, config: Mapping[str, Any]) -> bool:
    return (
        source.WEIGHTS_FILE in folder.files or "vq_config" in config or "num_embeddings" in config
    )
