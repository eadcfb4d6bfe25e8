"""Writes an output in the formats of other programs. Each file here holds one format."""

from __future__ import annotations

from pipeline.derive.export.llada import llada_task
from pipeline.derive.export.megatron import megatron_task
from pipeline.execution.task import Task
from pipeline.job.derive import ExportOptions
from pipeline.output.layout import Output

EXPORTERS = {"llada-pt": llada_task, "megatron": megatron_task}


def export_task(output: Output, options: ExportOptions) -> Task:
    return EXPORTERS[options.format](output, options)
