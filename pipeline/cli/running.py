"""What `run`, `pack` and `export` print while they work and when they end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from typer import Exit

from pipeline.cli.printing import log, print_json, progress_bar, say
from pipeline.errors import Interrupted
from pipeline.wording import duration

if TYPE_CHECKING:
    from pipeline.execution.progress import Progress
    from pipeline.execution.summary import Summary


def run_and_report(
    label: str,
    start: Callable[[Callable[[Progress], None]], Summary],
    as_json: bool,
    more: Callable[[Summary], tuple[Mapping[str, Any], Sequence[str]]] | None = None,
) -> Summary:
    """Exits unless all went well. `more` gives a command's own JSON keys and lines."""
    from pipeline.cli.summary import summary_lines

    unit = "images" if label == "Tokenizing" else "samples"
    try:
        # Whatever a library prints must stay out of the JSON.
        with progress_bar(label) as update, redirect_stdout(sys.stderr):
            summary = start(lambda progress: update(progress.share, 1, _describe(progress, unit)))
    except Interrupted as interruption:
        advice = "Finished shards are kept. Run the same command again to resume."
        raise Interrupted(interruption.signal_number, advice) from None
    values, lines = more(summary) if more else ({}, ())
    for line in (*summary_lines(summary), *lines):
        log.info("%s", line) if as_json else say(line)
    if as_json:
        print_json({**summary.as_json(), **values})
    if summary.stopped:
        log.error("the run stopped early: %s", summary.stopped)
    elif summary.exit_status:
        log.error("some shards are not done. Mend or --exclude them, and run again.")
    if summary.exit_status:
        raise Exit(summary.exit_status)
    return summary


def _describe(progress: Progress, unit: str) -> str:
    parts = [f"{progress.shards_done:,} of {progress.shards_total:,} shards"]
    if not progress.workers:
        return f"{parts[0]}, waiting for a worker"
    parts += [f"{progress.images:,} {unit}", f"{progress.images_per_second:,.1f} a second"]
    if progress.seconds_left is not None:
        parts.append(f"{duration(progress.seconds_left)} left")
    return ", ".join(parts)
