"""The main job, as a task for the executor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from pipeline.errors import StorageError, UsageError
from pipeline.execution.driver import execute
from pipeline.execution.task import Task
from pipeline.filters.selection import Selection
from pipeline.job.options import Job
from pipeline.job.recipe import recipe_of
from pipeline.model.spec import EncoderSpec
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest, find_manifest
from pipeline.output.runs import Progress
from pipeline.output.summary import Summary
from pipeline.storage import Storage
from pipeline.tokenize.donors import read_reused
from pipeline.tokenize.encoders import encoder_for_job, recipe_weights, with_default_view
from pipeline.tokenize.hooks import RunHooks
from pipeline.tokenize.reading import find_shards, settle, warn_of_unmatched_names
from pipeline.tokenize.selection import check_selection, open_selection
from pipeline.tokenize.worker import WorkerConfig, open_worker

if TYPE_CHECKING:
    from pipeline.clip.source import ClipSource

RULES = 1
"""Raise this when a change to decoding or sizing gives an ordinary image other pixels."""


def run(job: Job, on_progress: Callable[[Progress], None] | None = None) -> Summary:
    """Does what `shardtok run` does. Shards that failed are in the summary, and raise nothing.

    A job that cannot start raises ShardtokError, whose `exit_status` is the command's.
    """
    return execute(tokenize_task(job), on_progress)


def tokenize_task(job: Job, encoder: EncoderSpec | None = None, read_weights: bool = True) -> Task:
    """`encoder` stands in for the job's model.

    Without `read_weights`, the models are taken to be those of the output, or of `--reuse`.
    """
    output = Output.at(job.output, job.storage_options.get("output"))
    input_storage = Storage(job.storage_options.get("input"))
    stored = find_manifest(output)
    job, inputs = find_shards(settle(job, stored), input_storage, output, stored)
    if stored is None:
        warn_of_unmatched_names(job, inputs.files, input_storage)
    encoder, clip = encoder or encoder_for_job(job, stored), _locate_clip(job)
    job = with_default_view(job, encoder)
    located: dict[str, EncoderSpec | ClipSource] = {"model": encoder}
    if clip:
        located["clip"] = clip
    known = stored
    if not stored and not read_weights and job.reuse:
        known = find_manifest(output.beside(job.reuse[0]))
    models = {role: _identify(role, each, known, read_weights) for role, each in located.items()}
    selection = open_selection(job, output)
    digests = {role: model["digest"] for role, model in models.items()}
    if read_weights:
        digests["model"] = recipe_weights(encoder, models["model"], stored)
    elif stored:
        digests["model"] = stored.recipe.get("weights", digests["model"])
    recipe = _recipe(job, encoder, digests, selection)
    if stored is None or stored.recipe != recipe:
        check_selection(job, selection, inputs.files, input_storage)
    manifest = Manifest.new(
        "tokens", inputs.root, recipe, 2, codebook_size=encoder.codebook_size, models=models
    )
    config = WorkerConfig(job, encoder, clip, output, manifest, selection)
    return Task(
        output=output,
        manifest=manifest,
        inputs=inputs,
        input_storage=input_storage,
        open_worker=partial(open_worker, config),
        hooks=RunHooks(config, read_reused(job, output, recipe)),
        attachments=[entries.attachment for entries in selection.entries.values()],
        options=job,
        wants_gpu=True,
        input_root=job.input_root,
        trash_days=job.trash_days,
        paths={f"--{role}": each.name for role, each in located.items() if each.name[:1] == "/"},
    )


def _recipe(
    job: Job, encoder: EncoderSpec, digests: Mapping[str, str], selection: Selection
) -> dict[str, object]:
    resolved = {
        "weights": digests["model"],
        "model_config": encoder.describe(),
        "clip": digests.get("clip"),
        **selection.recipe,
    }
    return {"rules": RULES, **recipe_of(job, resolved)}


def _locate_clip(job: Job) -> ClipSource | None:
    if not job.clip:
        return None
    from pipeline.clip.source import locate_clip

    return locate_clip(job.clip)


def _identify(
    role: str, model: EncoderSpec | ClipSource, stored: Manifest | None, read_weights: bool
) -> dict[str, str]:
    """Weights are hashed only when their version is not the one that the output has seen."""
    known = stored.models.get(role, {}) if stored else {}
    if (known.get("version") == model.version and "digest" in known) or not read_weights:
        digest = known.get("digest", "unread")
    else:
        try:
            digest = model.digest()
        except StorageError as error:
            raise UsageError(f"bad --{role}: {error}") from None
    return {"name": model.name, "version": model.version, "digest": digest}
