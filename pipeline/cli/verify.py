"""`shardtok verify`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from typer import Exit

from pipeline.cli.options import OutputArgument, given, open_output, with_flags
from pipeline.cli.printing import JsonFlag, log, print_json, progress_bar, say
from pipeline.errors import UsageError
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
    from pipeline.tools.verify.verdict import verify_output

    options = VerifyOptions(**given(flags))
    with progress_bar("verify") as progress:
        verdict = verify_output(*open_output(output), options, progress)
    agreement = verdict.agreement
    if json:
        print_json(_as_json(verdict, options.repair))
    else:
        _print(verdict, options.repair)
    if agreement and agreement.unread:
        causes = some([f"{shard} ({cause})" for shard, cause in agreement.unread.items()], 1)
        log.warning("Samples of these shards could not be tokenized again: %s.", causes)
    if verdict.faults:
        raise Exit(1)
    if agreement and not agreement.samples:
        raise UsageError("--recompute compared nothing. It needs a finished shard and its input.")


def _as_json(verdict: Verdict, repaired: bool) -> dict[str, Any]:
    agreement = verdict.agreement
    return {
        "checked": verdict.checked,
        "pending": len(verdict.state.ledger.pending),
        "damaged": verdict.damaged,
        "faults": [vars(fault) for fault in verdict.faults],
        "repaired": repaired,
        "recompute": agreement
        and {
            "samples": agreement.samples,
            "identical_samples": agreement.identical_samples,
            "tokens": agreement.tokens,
            "agreement": agreement.equal_tokens / agreement.tokens if agreement.tokens else None,
        },
    }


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
        say(f"No input was found for {some(verdict.kept)}, so {DAMAGED} keeps what was there.")
    mendable = any(fault.reason != "stray" for fault in faults)
    if mendable and not repaired:
        say(f"Next: `shardtok verify --repair`, then the same {command} as before.")
        return
    if mendable:
        say("Repaired: the indexes list the sound shards only.")
    if pending := len(state.ledger.pending):
        say(f"Not done yet: {counted(pending, 'shard')}, for the next {command}.")


def _describe(agreement: Agreement) -> str:
    # Rounded down, so that 100% means every id.
    share = agreement.equal_tokens * 10_000 // agreement.tokens / 100
    return (
        f"Tokenized {counted(agreement.samples, 'sample')} again: {share:g}% of "
        f"{agreement.tokens:,} ids agree, and {agreement.identical_samples:,} of the samples in "
        f"full. They were written in {' and '.join(sorted(agreement.written_in))}, and computed "
        f"now in {agreement.precision}."
    )
