"""`shardtok pack` and `shardtok export`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.cli.options import OutputArgument, given, open_output, with_flags
from pipeline.cli.printing import JsonFlag
from pipeline.cli.run import run_task
from pipeline.job.derive import ExportOptions, PackOptions

if TYPE_CHECKING:
    from pipeline.output.summary import Summary


@with_flags(PackOptions, without=["gpus_per_worker"])
def pack(output: OutputArgument, json: JsonFlag = False, **flags: Any) -> None:
    """Pack an output's samples into sequences of one length, for the language model.

    A rerun packs only the shards that are new or have changed.
    """
    from pipeline.derive.pack.task import pack_task

    make_task = partial(pack_task, open_output(output)[0], PackOptions(**given(flags)))
    run_task("pack", "samples", make_task, json, _sequence_figures)


@with_flags(ExportOptions, without=["gpus_per_worker"])
def export(output: OutputArgument, json: JsonFlag = False, **flags: Any) -> None:
    """Write an output in the format of another program.

    A rerun exports only the shards that are new or have changed.
    """
    from pipeline.derive.export import export_task

    options = ExportOptions(**given(flags))
    more = _sequence_figures if options.format == "megatron" else None
    run_task("export", "samples", partial(export_task, open_output(output)[0], options), json, more)


def _sequence_figures(summary: Summary) -> tuple[dict[str, Any], list[str]]:
    sequences, padding = summary.counts["sequences"], summary.counts["padding"]
    share = padding / (padding + summary.counts["tokens"] or 1)
    line = f"sequences {sequences:,}, with {share:.2%} padding"
    return {"sequences": sequences, "padding_share": share}, [line]
