"""`shardtok run`, and the progress and summary that every task prints."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any

from typer import Exit

from pipeline.cli.options import JobFile, load_job, with_flags
from pipeline.cli.printing import JsonFlag, log, print_json, progress_bar, say
from pipeline.errors import Interrupted
from pipeline.job.options import Job
from pipeline.wording import counted, duration

if TYPE_CHECKING:
    from pipeline.execution.task import Task
    from pipeline.output.runs import Progress
    from pipeline.output.summary import Summary


@with_flags(Job)
def run(job_file: JobFile = None, json: JsonFlag = False, **flags: Any) -> None:
    """Tokenize shards of images. A rerun does only what is new, changed or missing.

    Exit status: 0 done, 1 some shards failed, 2 the job cannot start, 3 another run is writing
    this output.
    """
    from pipeline.tokenize.task import tokenize_task

    run_task("Tokenizing", "images", partial(tokenize_task, load_job(job_file, flags)), json)


def run_task(
    label: str,
    unit: str,
    make_task: Callable[[], Task],
    as_json: bool,
    more: Callable[[Summary], tuple[Mapping[str, Any], Sequence[str]]] | None = None,
) -> None:
    """Exits unless all went well. `more` gives a command's own JSON keys and lines."""
    from pipeline.execution.driver import execute

    with showing_progress(label, unit) as hooks:
        summary = execute(make_task(), **hooks)
    values, lines = more(summary) if more else ({}, ())
    print_outcome(summary, as_json, values, lines)


@contextmanager
def showing_progress(label: str, unit: str) -> Iterator[dict[str, Any]]:
    """Gives the keywords `on_progress` and `on_wait`."""
    try:
        # Whatever a library prints must stay out of the JSON.
        with progress_bar(label) as show, redirect_stdout(sys.stderr):
            show(0, 1, "waiting for the listing of the input, and the checks of the job")
            yield {
                "on_progress": lambda progress: show(progress.share, 1, _describe(progress, unit)),
                "on_wait": lambda what: show(0, 1, f"waiting for {what}"),
            }
    except Interrupted as interruption:
        advice = "Finished shards are kept. Run the same command again to resume."
        raise Interrupted(interruption.signal_number, advice) from None


def print_outcome(
    summary: Summary, as_json: bool, values: Mapping[str, Any], lines: Sequence[str]
) -> None:
    """Exits unless all went well."""
    from pipeline.cli.summary import summary_lines

    for line in (*summary_lines(summary), *lines):
        log.info("%s", line) if as_json else say(line)
    if as_json:
        print_json({**summary.as_json(), **values})
    if summary.stopped:
        log.error("the run stopped early: %s", summary.stopped)
    elif summary.exit_status:
        log.error("some shards are not done. Fix their inputs or --exclude them, and run again.")
    if summary.exit_status:
        raise Exit(summary.exit_status)


def _describe(progress: Progress, unit: str) -> str:
    parts = [f"{progress.shards_done:,} of {progress.shards_total:,} shards"]
    if not progress.workers:
        return f"{parts[0]}, waiting for {progress.waiting_for or 'a worker'}"
    done = counted(progress.images, unit.removesuffix("s"))
    parts += [done, f"{progress.images_per_second:,.1f} a second"]
    if progress.seconds_left is not None:
        parts.append(f"{duration(progress.seconds_left)} left")
    return ", ".join(parts)
