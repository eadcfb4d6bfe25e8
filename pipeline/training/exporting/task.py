"""Checks a request to export, and makes it a task for the executor."""

from __future__ import annotations

from pipeline.errors import UsageError
from pipeline.execution.task import Task
from pipeline.job.execution import Execution
from pipeline.output.layout import Output
from pipeline.training.exporting.workers import LladaWorker, MegatronWorker
from pipeline.training.fields import find_view
from pipeline.training.source import open_source


def export_task(
    output: Output, to: Output, options: Execution, *, format: str, view: str | None
) -> Task:
    if format == "megatron":
        if view is not None:
            raise UsageError("A packed output has one view. Pass --view to `shardtok pack`.")
        source = open_source(output, "packed", to)
        return source.task(format, to, {}, MegatronWorker(source.checksums).make_worker, options)
    source = open_source(output, "tokens", to)
    view = find_view(source.dataset.recipe["views"], view, str(output))
    worker = LladaWorker(source.checksums, view)
    return source.task(format, to, {"view": view}, worker.make_worker, options)
