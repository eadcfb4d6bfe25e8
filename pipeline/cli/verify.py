"""`shardtok verify`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from pipeline.cli.options import OutputArgument, output_and_options
from pipeline.cli.printing import JsonFlag, log, print_json, progress_bar, say
from pipeline.errors import UsageError
from pipeline.wording import counted, some

if TYPE_CHECKING:
    from pipeline.tools.verify.recompute import Agreement
    from pipeline.tools.verify.verifying import Verdict

FAULTS_SHOWN = 20


def verify(
    output: OutputArgument,
    recompute: Annotated[
        int,
        Option(metavar="N", min=0, help="Tokenize N random samples again, and compare the ids."),
    ] = 0,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="For --recompute: where the model lies now."),
    ] = None,
    repair: Annotated[
        bool,
        Option("--repair", help="Mark damaged shards for the next run, and rewrite the indexes."),
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Check every shard of an output against its receipt, and the indexes against both.

    The exit status is 1 if anything is damaged. Without --repair nothing is written, so it can run
    beside a live run.
    """
    from pipeline.output.layout import Output
    from pipeline.storage import Storage
    from pipeline.tools.verify.verifying import verify_output

    if model and not recompute:
        raise UsageError("--model is for --recompute N. Pass both, or neither.")
    url, options = output_and_options(output)
    with progress_bar("verify") as progress:
        verdict = verify_output(
            Output.at(url, options.get("output")),
            Storage(options.get("input")),
            samples=recompute,
            model=model,
            repairing=repair,
            progress=progress,
        )
    agreement = verdict.agreement
    if json:
        print_json(_as_json(verdict, repair))
    else:
        _print(verdict, repair)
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
        "pending": len(verdict.survey.ledger.pending),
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
    from pipeline.output.layout import KINDS
    from pipeline.tools.verify.repair import KEPT

    survey, faults = verdict.survey, verdict.faults
    command = f"`shardtok {KINDS[survey.dataset.kind].command}`"
    found = counted(len(faults), "fault") if faults else "no damage"
    say(f"Checked {counted(verdict.checked, 'shard')} of {survey.output}: {found}.")
    for fault in faults[:FAULTS_SHOWN]:
        say(f"  {fault.name}: {fault.detail} ({fault.reason})")
    if len(faults) > FAULTS_SHOWN:
        say(f"  and {len(faults) - FAULTS_SHOWN:,} more, which --json lists")
    if verdict.agreement and verdict.agreement.tokens:
        say(_describe(verdict.agreement))
    if verdict.kept:
        say(f"No input was found for {some(verdict.kept)}, so {KEPT} keeps what was there.")
    mendable = any(fault.reason != "stray" for fault in faults)
    if mendable and not repaired:
        say(f"Next: `shardtok verify --repair`, then the same {command} as before.")
        return
    if mendable:
        say("Repaired: the indexes list the sound shards only.")
    if pending := len(survey.ledger.pending):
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
