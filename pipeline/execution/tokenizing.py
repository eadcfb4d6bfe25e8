"""The main job, as a task for the executor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.errors import StorageError, UsageError
from pipeline.execution.driver import execute
from pipeline.execution.progress import Progress
from pipeline.execution.summary import Summary
from pipeline.execution.task import Task, Worker
from pipeline.job.options import Job
from pipeline.model.source import ModelSource, locate_model
from pipeline.output.layout import Dataset, Output
from pipeline.output.recipe import token_recipe
from pipeline.shards.discover import find_inputs
from pipeline.storage import Storage

if TYPE_CHECKING:
    from pipeline.clip.source import ClipSource


def run(job: Job, on_progress: Callable[[Progress], None] | None = None) -> Summary:
    """Does what `shardtok run` does. Shards that failed are in the summary, and raise nothing.

    A job that cannot start raises ShardtokError, whose `exit_status` is the command's.
    """
    return execute(token_task(job), on_progress)


def token_task(job: Job, read_weights: bool = True) -> Task:
    """Without `read_weights`, the models are taken to be those that the output was written with."""
    output = Output.at(job.output, job.storage_options.get("output"))
    input_storage = Storage(job.storage_options.get("input"))
    inputs = find_inputs(job.input, input_storage)
    stored = output.find_dataset()
    source, clip = locate_model(job.model), None
    sources: dict[str, ModelSource | ClipSource] = {"model": source}
    if job.clip:
        from pipeline.clip.source import locate_clip

        sources["clip"] = clip = locate_clip(job.clip)
    models = {role: _identify(role, each, stored, read_weights) for role, each in sources.items()}
    digests = {role: model["digest"] for role, model in models.items()}
    return Task(
        kind="tokens",
        output=output,
        inputs=inputs,
        input_storage=input_storage,
        recipe=token_recipe(job, digests, source.config.describe()),
        make_worker=partial(_make_worker, job, source, digests["model"], clip),
        options=job,
        wants_gpu=True,
        input_root=job.input_root,
        codebook_size=source.config.num_embeddings,
        models=models,
        paths={f"--{role}": each.name for role, each in sources.items() if each.name[:1] == "/"},
    )


def _identify(
    role: str, source: ModelSource | ClipSource, stored: Dataset | None, read_weights: bool
) -> dict[str, str]:
    known = stored.models.get(role, {}) if stored else {}
    if known.get("version") == source.version or not read_weights:
        digest = known.get("digest", "unread")
    else:
        try:
            if isinstance(source, ModelSource):
                source.check()
            digest = source.digest()
        except StorageError as error:
            raise UsageError(f"bad --{role}: {error}") from None
    return {"name": source.name, "version": source.version, "digest": digest}


def _make_worker(*arguments: Any, **options: Any) -> Worker:
    """Keeps the worker's imports out of the driver."""
    from pipeline.execution.worker import TokenWorker

    return TokenWorker(*arguments, **options)
