"""`shardtok status`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pipeline.cli.options import OutputArgument, open_output
from pipeline.cli.printing import JsonFlag, print_json, say
from pipeline.wording import counted, duration, rounded, some

if TYPE_CHECKING:
    from pipeline.tools.status import Fate, GoneInputs, Watched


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
    from pipeline.cli.summary import print_summary
    from pipeline.output.manifest import read_manifest
    from pipeline.output.state import read_state
    from pipeline.output.summary import summarize
    from pipeline.tools.status import find_gone_inputs, samples_left_out, watch_holder

    place, inputs = open_output(output)
    manifest = read_manifest(place)
    if skipped or filtered:
        asked: dict[Fate, bool] = {"skipped": skipped, "filtered": filtered}
        fates = [fate for fate in asked if asked[fate]]
        for row in samples_left_out(read_state(place, manifest), fates):
            print_json(row)
        return
    # First, so that the totals include what a run finishes while it is being watched.
    watched = watch_holder(place)
    state = read_state(place, manifest)
    summary, gone = summarize(state), find_gone_inputs(state, inputs)
    if json:
        more = {"lease": watched and watched.as_json(), "input_gone": gone.shards}
        print_json({**summary.as_json(), **more, "inputs_listed": gone.unlisted is None})
        return
    print_summary(replace(summary, input_gone=()))
    _print_inputs(gone, manifest.input_root)
    say(_describe(watched) if watched else "No run is writing this output.")


def _print_inputs(gone: GoneInputs, root: str) -> None:
    if gone.shards:
        say(
            f"The input of {counted(len(gone.shards), 'shard')} was removed from {root}: "
            f"{some(gone.shards)}. The output stays until a run with --prune."
        )
    if gone.unlisted:
        say(f"The inputs were not listed, so more may have been removed: {gone.unlisted}.")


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
