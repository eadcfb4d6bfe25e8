"""`shardtok pack`, and what `shardtok export` shares with it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from pipeline.cli.options import OutputArgument, given, output_and_options, with_flags
from pipeline.cli.printing import JsonFlag
from pipeline.job.execution import Execution
from pipeline.job.validation import Text, option

if TYPE_CHECKING:
    from pipeline.execution.summary import Summary
    from pipeline.execution.task import Task
    from pipeline.output.layout import Output

MAX_LENGTH = 2**24

ToOption = Annotated[str, Option(metavar="URL", help="The folder to write, on disk or S3.")]


class _OnCpus(Execution):
    workers: Text | None = option(
        None, "Workers, or MIN:MAX for an autoscaling pool. Default: one for each core.", "N"
    )


with_executor_flags = with_flags(_OnCpus, without=["gpus_per_worker"])


@with_executor_flags
def pack(
    output: OutputArgument,
    to: ToOption,
    length: Annotated[
        int, Option(metavar="N", min=1, max=MAX_LENGTH, help="Tokens in a sequence, such as 8192.")
    ],
    text_tokenizer: Annotated[
        str,
        Option(metavar="MODEL", help="A folder or hub id with tokenizer.json and config.json."),
    ],
    layout: Annotated[
        str,
        Option(
            metavar="TEXT",
            help="A sample's parts, in order: '{image}{txt}', or "
            "'{source}{json.instruction}{target}'.",
        ),
    ] = "{txt}{image}",
    view: Annotated[
        str | None, Option("--view", metavar="VIEW", help="The view, if the output has several.")
    ] = None,
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Pack an output's samples into sequences of one length, for the language model.

    A rerun packs only the shards that are new or have changed.
    """
    from pipeline.training.packing.task import pack_task

    task = pack_task(
        *source_and_destination(output, to),
        Execution(**given(flags)),
        length=length,
        text_tokenizer=text_tokenizer,
        layout=layout,
        view=view,
    )
    run_task("pack", task, json)


def source_and_destination(argument: str, to: str) -> tuple[Output, Output]:
    """A job file's options for its output hold for `to` too, if that is the same kind of store."""
    from pipeline.output.layout import Output
    from pipeline.storage import protocol

    url, storage_options = output_and_options(argument)
    options = storage_options.get("output")
    alike = protocol(to) == protocol(url)
    return Output.at(url, options), Output.at(to, options if alike else None)


def run_task(label: str, task: Task, as_json: bool) -> None:
    from pipeline.cli.running import run_and_report
    from pipeline.execution.driver import execute

    more = None if task.kind == "llada-pt" else _sequence_figures
    run_and_report(label, partial(execute, task), as_json, more)


def _sequence_figures(summary: Summary) -> tuple[dict[str, Any], list[str]]:
    sequences, padding = summary.counts["sequences"], summary.counts["padding"]
    share = padding / (padding + summary.counts["tokens"] or 1)
    line = f"sequences {sequences:,}, with {share:.2%} padding"
    return {"sequences": sequences, "padding_share": share}, [line]
