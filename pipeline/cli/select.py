"""`shardtok select` and `shardtok remove`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from typer import Exit

import pipeline
from pipeline.cli.options import OutputArgument, given, with_flags
from pipeline.cli.printing import JsonFlag, log, print_json, progress_bar, say
from pipeline.cli.run import print_outcome, showing_progress
from pipeline.errors import Interrupted
from pipeline.job.select import RemoveOptions, SelectOptions
from pipeline.wording import counted, some

if TYPE_CHECKING:
    from pipeline.derive.remove import Removal


@with_flags(SelectOptions, without=["gpus_per_worker"])
def select(output: OutputArgument, json: JsonFlag = False, **flags: Any) -> None:
    """Make a new output from a finished one: a subset, new captions, or a split. It needs no GPU.

    A rerun brings it up to date with OUTPUT and with the files that the options name.
    """
    SelectOptions(**given(flags))
    with showing_progress("Selecting", "images") as hooks:
        result = pipeline.select(output, **given(flags), **hooks)
    print_outcome(result.summary, json, result.as_json(), ())


@with_flags(RemoveOptions)
def remove(output: OutputArgument, json: JsonFlag = False, **flags: Any) -> None:
    """Take the listed samples out of an output for good. Later runs do not bring them back.

    Exit status: 0 done, 1 some shards could not be checked, 2 a bad option or list, 3 a run is
    writing this output.
    """
    options = RemoveOptions(**given(flags))
    try:
        with progress_bar("Removing") as show:
            removal = pipeline.remove(
                output,
                **options.model_dump(),
                on_progress=lambda n, of, verb: show(n, of, f"{n:,} of {of:,} shards {verb}"),
            )
    except Interrupted as interruption:
        raise Interrupted(interruption.signal_number, "Run the same command again.") from None
    for line in _lines(removal):
        log.info("%s", line) if json else say(line)
    if json:
        print_json(removal.as_json())
    if removal.unchecked:
        log.error(
            "%s could not be checked, being away or damaged: %s. "
            "Run `shardtok verify --repair`, or bring them back and run this again.",
            counted(len(removal.unchecked), "shard"),
            some(removal.unchecked),
        )
        raise Exit(removal.exit_status)


def _lines(removal: Removal) -> Iterator[str]:
    verb = "Would remove" if removal.dry_run else "Removed"
    samples, shards = counted(removal.matched, "sample"), counted(len(removal.shards), "shard")
    yield f"{verb} {samples} from {shards} of {removal.output}."
    if removal.unmatched:
        examples = ", ".join(map(repr, removal.unmatched_examples))
        yield f"Entries that found no sample: {removal.unmatched:,}, such as {examples}."
    if removal.already_listed:
        yield f"Entries that an earlier `remove` already listed: {removal.already_listed:,}."
    if removal.matched and not removal.dry_run:
        yield "Run `select`, `pack` and `export` again for each output made from this one."
