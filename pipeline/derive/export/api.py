"""`pipeline.export`, and what it reports."""

from __future__ import annotations

from os import PathLike
from typing import Any

from pipeline.derive.export.energon import energon_task
from pipeline.derive.export.llada import llada_task
from pipeline.derive.export.megatron import megatron_task
from pipeline.derive.export.parquet import parquet_task
from pipeline.derive.location import open_output
from pipeline.derive.result import DeriveResult, padding_share
from pipeline.execution.driver import OnProgress, OnWait, execute
from pipeline.job.derive import ExportFormat, ExportOptions

EXPORTERS = {
    "llada-pt": llada_task,
    "megatron": megatron_task,
    "energon": energon_task,
    "parquet": parquet_task,
}


class ExportResult(DeriveResult):
    sequences: int | None
    padding_share: float | None
    """Both are None unless the source is packed."""


def export(
    output: str | PathLike[str],
    *,
    to: str | PathLike[str],
    format: ExportFormat,
    view: str | None = None,
    val_shards: str | list[str] | None = None,
    on_progress: OnProgress | None = None,
    on_wait: OnWait = lambda what: None,
    **execution: Any,
) -> ExportResult:
    """Does what `shardtok export` does. `execution` has its other flags, such as `workers=8`.

    Shards that failed are in the result. A job that cannot start raises ShardtokError.
    """
    options = ExportOptions(to=to, format=format, view=view, val_shards=val_shards, **execution)
    source, _ = open_output(output, options.storage_options)
    summary = execute(EXPORTERS[options.format](source, options), on_progress, on_wait)
    if format != "megatron" and not summary.counts["sequences"]:
        return ExportResult(summary, sequences=None, padding_share=None)
    sequences = summary.counts["sequences"]
    return ExportResult(summary, sequences=sequences, padding_share=padding_share(summary))
