"""The encoder that a job asks for, and the one that wrote an output."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from pipeline.errors import StorageError, UsageError
from pipeline.job.options import Job
from pipeline.job.tools import EncodeOptions
from pipeline.model.families import FAMILIES_WITH_DECODER, locate_encoder
from pipeline.model.glm_image import GlmImageSpec
from pipeline.model.llada.spec import LladaSpec
from pipeline.model.spec import DecodingSpec, EncoderSpec
from pipeline.model.tensor_digest import tensor_digest
from pipeline.output.manifest import Manifest

if TYPE_CHECKING:
    import numpy as np

AnyOptions = TypeVar("AnyOptions", Job, EncodeOptions)


def encoder_for_job(job: Job | EncodeOptions, stored: Manifest | None = None) -> EncoderSpec:
    """With `--encoder`, the default `--model` is not passed on."""
    is_unnamed = job.encoder and "model" not in job.model_fields_set
    spec = locate_encoder(None if is_unnamed else job.model, job.encoder, job.latents == "mean")
    return _as_first_read(spec, stored)


def with_default_view(job: AnyOptions, spec: EncoderSpec) -> AnyOptions:
    """The job with the encoder's own view, unless `--view` was given."""
    if "view" in job.model_fields_set:
        return job
    view = (spec.default_view,) if isinstance(job, Job) else spec.default_view
    return job.model_copy(update={"view": view})


def encoder_for_output(output: str, manifest: Manifest, model: str | None = None) -> EncoderSpec:
    """`model` says where the weights lie now. Other weights than the output's are refused."""
    recipe, name = manifest.recipe, model or _stored_name(manifest)
    own_class = recipe.get("encoder")
    if not name:
        raise UsageError(f"{output} has lost the record of where its model lies. Pass --model.")
    try:
        spec = _locate(name, manifest)
    except UsageError as error:
        if model or own_class:
            raise
        raise UsageError(f"{error} --model says where it is now.") from None
    spec = _as_first_read(spec, manifest)
    config = json.loads(json.dumps(spec.describe()))
    if config != recipe["model_config"] or not (
        spec.digest() == recipe["weights"] or _has_stored_tensors(spec, manifest)
    ):
        raise UsageError(
            f"{spec.name} is not the model that wrote {output}. Pass --model with the weights "
            f"sha256:{recipe['weights'][:12]} and their own configuration."
        )
    return spec


def recipe_weights(spec: EncoderSpec, record: dict[str, str], stored: Manifest | None) -> str:
    """The digest for the recipe: the output's own, if these files are a new save of its tensors.

    `record` is the model's entry for the manifest. It gets the digest of the `tensors`.
    """
    known = stored.models.get("model", {}) if stored else {}
    weights = stored.recipe.get("weights", record["digest"]) if stored else record["digest"]
    if record["digest"] == known.get("digest") and "tensors" in known:
        record["tensors"] = known["tensors"]
        return weights
    try:
        if stored and record["digest"] != weights and _has_stored_tensors(spec, stored):
            record["tensors"] = tensor_digest(spec) or ""
            return weights
        record["tensors"] = tensor_digest(spec, may_download=False) or ""
    except StorageError as error:
        raise UsageError(f"bad --model: {error}") from None
    return record["digest"]


def _has_stored_tensors(spec: EncoderSpec, manifest: Manifest) -> bool:
    """Where their digest was not recorded, as for a model on the hub, the old files are read."""
    tensors = manifest.models.get("model", {}).get("tensors")
    if not tensors and (name := _stored_name(manifest)):
        with suppress(UsageError):
            old = _locate(name, manifest)
            if old.describe() == spec.describe() and old.digest() == manifest.recipe["weights"]:
                tensors = tensor_digest(old)
    return bool(tensors) and tensor_digest(spec) == tensors


def _stored_name(manifest: Manifest) -> str | None:
    """A hub model's name may lack its subfolder, which follows the commit in its version."""
    record = manifest.models.get("model", {})
    repo, _, commit = record.get("name", "").partition("@")
    pinned, _, folder = record.get("version", "").partition("/")
    if folder and pinned == commit and repo.count("/") == 1:
        return f"{repo}/{folder.rstrip('/')}@{commit}"
    return record.get("name") or manifest.recipe.get("encoder")


def _locate(name: str, manifest: Manifest) -> EncoderSpec:
    own_class, mean_only = manifest.recipe.get("encoder"), manifest.recipe.get("latents") == "mean"
    return locate_encoder(None if name == own_class else name, own_class, mean_only)


def decoder_for_output(
    output: str, manifest: Manifest, model: str | None = None
) -> Callable[[np.ndarray], np.ndarray] | None:
    """A function from stored ids or latents to uint8 [height, width, 3].

    None if the family has no decoder. UsageError if the model cannot be found or loaded.
    """
    if manifest.recipe["model_config"].get("family") not in FAMILIES_WITH_DECODER:
        return None
    spec = encoder_for_output(output, manifest, model)
    return spec.load_decoder() if isinstance(spec, DecodingSpec) else None


def _as_first_read(spec: EncoderSpec, stored: Manifest | None) -> EncoderSpec:
    """Release 0.1.0 read GLM-Image's checkpoint as LLaDA2.0-Uni's, and its outputs stay so."""
    has_no_family = stored and "family" not in stored.recipe.get("model_config", {})
    return LladaSpec(spec.source) if isinstance(spec, GlmImageSpec) and has_no_family else spec
