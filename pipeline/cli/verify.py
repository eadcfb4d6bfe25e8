"""`shardtok verify`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from typer import Exit

from pipeline.cli.options import OutputArgument, given, with_flags
from pipeline.cli.printing import JsonFlag, print_json, progress_bar, say
from pipeline.job.tools import VerifyOptions
from pipeline.wording import counted, one_line, some

if TYPE_CHECKING:
    from pipeline.tools.verify.recompute import Agreement
    from pipeline.tools.verify.verdict import Verdict

FAULTS_SHOWN = 20


@with_flags(VerifyOptions)
def verify(output: OutputArgument, json: JsonFlag = False, **flags: Any) -> None:
    """Check every shard of an output against its receipt, and the indexes against both.

    The exit status is 1 if anything is damaged. Without --repair nothing is written, so it can run
    beside a live run.
    """
    from pipeline.tools.verify import api

    with progress_bar("verify") as progress:
        result = api.verify(output, on_progress=progress, **given(flags))
    if json:
        print_json(result.as_json())
    else:
        _print(result.verdict, result.repaired)
    raise Exit(result.exit_status)


def _print(verdict: Verdict, repaired: bool) -> None:
    from pipeline.output.kinds import KINDS
    from pipeline.output.layout import DAMAGED

    state, faults = verdict.state, verdict.faults
    command = f"`shardtok {KINDS[state.manifest.kind].command}`"
    found = counted(len(faults), "fault") if faults else "no damage"
    say(f"Checked {counted(verdict.checked, 'shard')} of {state.output}: {found}.")
    for fault in faults[:FAULTS_SHOWN]:
        say(one_line(f"  {fault.name}: {fault.detail} ({fault.reason})"))
    if len(faults) > FAULTS_SHOWN:
        say(f"  and {len(faults) - FAULTS_SHOWN:,} more, which --json lists")
    if verdict.agreement and verdict.agreement.tokens:
        say(_describe(verdict.agreement))
    if verdict.kept:
        say(f"Moved to {DAMAGED}, until a run has made a replacement: {some(verdict.kept)}.")
    mendable = any(fault.reason != "stray" for fault in faults)
    if mendable and not repaired:
        needs_run = any(fault.costs_the_shard for fault in faults)
        then = f", then the same {command} as before" if needs_run else ""
        say(f"Next: `shardtok verify --repair`{then}.")
        return
    if mendable:
        say("Repaired: every sound shard has its receipt, and the indexes list no others.")
    if pending := len(state.ledger.pending):
        say(f"Not done yet: {counted(pending, 'shard')}, for the next {command}.")


def _describe(agreement: Agreement) -> str:
    # Rounded down, so that 100% means every id.
    share = agreement.equal_tokens * 10_000 // agreement.tokens / 100
    return (
        f"Tokenized {counted(agreement.samples, 'sample')} again: {share:g}% of "
        f"{agreement.tokens:,} {agreement.unit} agree, and {agreement.identical_samples:,} of the "
        f"samples in full. They were written in {' and '.join(sorted(agreement.written_in))}, and "
        f"computed now in {agreement.precision}."
    )
