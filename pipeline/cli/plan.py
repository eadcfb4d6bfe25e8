"""`shardtok plan`."""

from __future__ import annotations

import tempfile
from collections import Counter
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from pipeline.cli.options import JobFile, job_values, with_flags
from pipeline.cli.printing import JsonFlag, Lines, log, print_json, progress_bar, say_labelled
from pipeline.job.options import Job
from pipeline.job.tools import PlanOptions
from pipeline.wording import counted, duration, rounded, size, some

if TYPE_CHECKING:
    from pipeline.tools.plan.forecast import Estimate, Forecast

_OUTPUT_HELP = "The run's output. Without it, the estimate is for the whole input."


@with_flags(PlanOptions, Job, without=["output"])
def plan(
    job_file: JobFile = None,
    output: Annotated[str | None, Option(metavar="URL", help=_OUTPUT_HELP)] = None,
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Say what run would do with the same options, and estimate its tokens, time and cost.

    It reads a sample of the input and no weights, and writes nothing.
    """
    from pipeline.tools.plan import forecast

    options = {key: flags.pop(key) for key in PlanOptions.model_fields}
    values = job_values(job_file, {**flags, "output": output})
    has_output = values.get("output") is not None
    with tempfile.TemporaryDirectory() as empty, progress_bar("plan") as progress:
        progress(0, None, "reading a sample of the input")
        result = forecast.plan(
            Job(**values if has_output else {**values, "output": empty}), **options
        )
    if not has_output:
        result = replace(result, output=None)
    if json:
        print_json(asdict(result))
    else:
        say_labelled(_lines(result))
    for warning in result.warnings:
        log.warning("%s", warning)


def _lines(forecast: Forecast) -> Lines:
    todo, unsure, estimate = forecast.todo, forecast.unsure, forecast.estimate
    if forecast.output:
        yield "output", forecast.output
        yield "shards", f"{forecast.shards['done']:,} of {forecast.shards['total']:,} done"
    if forecast.no_input:
        yield "no input", some(forecast.no_input)
    if forecast.restored:
        yield "restore", f"{some(forecast.restored)}, from the trash or from another name"
    if not (todo or unsure):
        yield "to do", "nothing else" if forecast.restored else "nothing"
        return
    if todo:
        yield "to do", f"{counted(len(todo), 'shard')}, {size(estimate['input_bytes'])}"
        for why, count in Counter(todo.values()).most_common():
            yield "", f"{count:,} {why}: {some([shard for shard in todo if todo[shard] == why])}"
        yield from _estimate_lines(estimate)
    if unsure:
        yield "unsure", f"{counted(len(unsure), 'input')} may have changed: {some(unsure)}"
        hours = estimate["max_gpu_hours"]
        cost = "" if estimate["max_cost"] is None else f", at a cost of {estimate['max_cost']:,.2f}"
        yield "", f"If all their images have, the run takes {rounded(hours)} GPU-hours{cost}."
    rate, source = estimate["tokens_per_second"], estimate["rate_source"]
    yield "rate", f"{rounded(rate)} tokens a second, {source}"
    if not estimate["rate_is_measured"]:
        yield "", "To measure it, run the job with --limit 4 on your GPU, and plan again."


def _estimate_lines(estimate: Estimate) -> Lines:
    left_out = {
        "skipped": estimate["skipped"],
        "filtered": estimate["filtered"],
        "removed": estimate["removed"],
    }
    rest = "".join(f", {count:,} {fate}" for fate, count in left_out.items() if count)
    read = counted(estimate["samples_read"], "sample"), counted(estimate["shards_read"], "shard")
    yield "estimate", f"from {read[0]} in {read[1]}"
    yield "samples", f"{estimate['samples']:,} written{rest}"
    yield "tokens", f"{estimate['tokens']:,}"
    if estimate["reused"]:
        yield "reused", f"{counted(estimate['reused'], 'image')}, for which the encoder is not run"
    yield "size", size(estimate["output_bytes"])
    hours, cost = estimate["gpu_hours"], estimate["cost"]
    yield "time", f"{rounded(hours)} GPU-hours ({duration(hours * 3600)} of one worker)"
    yield "cost", "pass --gpu-price" if cost is None else f"{cost:,.2f}"
