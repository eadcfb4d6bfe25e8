"""`shardtok export`."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from pipeline.cli.options import OutputArgument, given
from pipeline.cli.pack import ToOption, run_task, source_and_destination, with_executor_flags
from pipeline.cli.printing import JsonFlag
from pipeline.job.execution import Execution


class Format(StrEnum):
    LLADA_PT = "llada-pt"
    MEGATRON = "megatron"


@with_executor_flags
def export(
    output: OutputArgument,
    to: ToOption,
    format: Annotated[
        Format,
        Option(
            help="llada-pt: a .pt file for each image of an output of `run`. "
            "megatron: a .bin and an .idx for each shard of an output of `pack`."
        ),
    ],
    view: Annotated[
        str | None, Option("--view", metavar="VIEW", help="For llada-pt: only this view.")
    ] = None,
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Write an output in the format of another program.

    A rerun exports only the shards that are new or have changed.
    """
    from pipeline.training.exporting.task import export_task

    places = source_and_destination(output, to)
    task = export_task(*places, Execution(**given(flags)), format=format.value, view=view)
    run_task("export", task, json)
