"""`shardtok status`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from pipeline.cli.options import OutputArgument, open_output
from pipeline.cli.printing import JsonFlag, print_json, say
from pipeline.wording import counted, duration, rounded, size, some

if TYPE_CHECKING:
    from pipeline.tools.status import Inspection, Watched


def status(
    output: OutputArgument,
    skipped: Annotated[
        bool, Option("--skipped", help="List the skipped samples instead, as JSON Lines.")
    ] = False,
    filtered: Annotated[
        bool, Option("--filtered", help="List the filtered samples instead, as JSON Lines.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Show an output's totals and failures, and the progress of the run that is writing it.

    It writes nothing, and works from any machine that can read the output.
    """
    from pipeline.tools import status as api

    if skipped or filtered:
        for row in cast(Iterator[Any], api.status(output, skipped=skipped, filtered=filtered)):
            print_json(row)
    elif json:
        print_json(vars(api.status(output)))
    else:
        _print(api.inspect_output(*open_output(output)))


def _print(found: Inspection) -> None:
    from pipeline.cli.summary import print_summary
    from pipeline.output.kinds import KINDS

    gone, manifest, trash = found.gone, found.state.manifest, found.result().trash
    print_summary(replace(found.summary, input_gone=()))
    if gone.stale:
        command = "select" if manifest.kind == "tokens" else KINDS[manifest.kind].command
        say(
            f"This output has {counted(len(gone.stale), 'stale shard')}, which "
            f"{manifest.input_root} has changed or dropped since: {some(gone.stale)}. "
            f"Run the same `shardtok {command}` again."
        )
    elif gone.shards:
        say(
            f"The input of {counted(len(gone.shards), 'shard')} was removed from "
            f"{manifest.input_root}: {some(gone.shards)}. "
            "The output stays until a run with --prune."
        )
    if gone.unlisted and manifest.is_derived:
        say(f"The source could not be read, so shards may be stale: {gone.unlisted}.")
    elif gone.unlisted:
        say(f"The inputs were not listed, so more may have been removed: {gone.unlisted}.")
    if trash["shards"]:
        say(f"The trash holds {counted(trash['shards'], 'shard')}, in {size(trash['bytes'])}.")
    say(_describe(found.watched) if found.watched else "No run is writing this output.")


def _describe(watched: Watched) -> str:
    who = f"process {watched.holder.pid} on {watched.holder.host}"
    if watched.state == "dead":
        return f"The last run ({who}) died. The next one takes its lease over, and continues."
    if watched.state == "silent":
        return (
            f"The lease is held by {who}, which has stopped renewing it: it is dead, paused or "
            "cut off. The next run takes it over."
        )
    progress, figures = watched.holder.progress, []
    if "shards_total" in progress:
        figures.append(f"{progress.get('shards_done', 0):,} of {progress['shards_total']:,} shards")
    if rate := progress.get("images_per_second"):
        figures.append(f"{rounded(rate)} images/s")
    if workers := progress.get("workers"):
        figures.append(counted(workers, "worker"))
    if (left := progress.get("seconds_left")) is not None:
        figures.append(f"about {duration(left)} left")
    return f"Running now, as {who}" + (f": {', '.join(figures)}." if figures else ".")
