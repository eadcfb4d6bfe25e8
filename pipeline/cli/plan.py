"""`shardtok plan`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pipeline.cli.options import JobFile, load_job, with_flags
from pipeline.cli.printing import JsonFlag, log, print_json, progress_bar, say
from pipeline.job.options import Job
from pipeline.job.tools import PlanOptions
from pipeline.wording import counted, duration, rounded, size, some

if TYPE_CHECKING:
    from pipeline.output.summary import Summary
    from pipeline.tools.plan.forecast import Forecast


@with_flags(PlanOptions, Job)
def plan(job_file: JobFile = None, json: JsonFlag = False, **flags: Any) -> None:
    """Say what run would do with the same options, and estimate its tokens, time and cost.

    It writes nothing, and reads a bounded sample of image headers and no weights.
    """
    from pipeline.output.summary import summarize
    from pipeline.tools.plan.forecast import make_forecast

    options = PlanOptions(**{key: flags.pop(key) for key in PlanOptions.model_fields})
    job = load_job(job_file, flags)
    with progress_bar("plan") as progress:
        progress(0, None, "reading a sample of image headers")
        forecast = make_forecast(job, options)
    summary = summarize(forecast.plan.state)
    if json:
        why = dict(sorted(forecast.plan.why.items()))
        more = {"todo": why, "estimate": asdict(forecast.estimate), "warnings": forecast.warnings}
        print_json({**summary.as_json(), **more})
    else:
        for label, line in _lines(forecast, summary):
            say(f"{label:<10}{line}")
    for warning in forecast.warnings:
        log.warning("%s", warning)


def _lines(forecast: Forecast, summary: Summary) -> Iterator[tuple[str, str]]:
    plan, estimate = forecast.plan, forecast.estimate
    yield "output", summary.output
    yield "shards", f"{summary.shards['done']:,} of {summary.shards['total']:,} done"
    if plan.absent:
        yield "no input", some(sorted(plan.absent))
    if not plan.todo:
        yield "to do", "nothing"
        return
    input_size = size(sum(shard.file.size for shard in plan.todo))
    yield "to do", f"{counted(len(plan.todo), 'shard')}, {input_size}"
    for why, count in Counter(plan.why.values()).most_common():
        yield "", f"{count:,} {why}: {some(sorted(s for s in plan.why if plan.why[s] == why))}"
    left_out = {"skipped": estimate.skipped, "filtered": estimate.filtered}
    rest = "".join(f", {count:,} {fate}" for fate, count in left_out.items() if count)
    sample = (
        f"{counted(estimate.samples_read, 'sample')} in {counted(estimate.shards_read, 'shard')}"
    )
    yield "estimate", f"from the headers of {sample}"
    yield "samples", f"{estimate.samples:,} written{rest}"
    yield "tokens", f"{estimate.tokens:,}"
    yield "size", size(estimate.output_bytes)
    hours = estimate.gpu_hours
    yield "time", f"{rounded(hours)} GPU-hours ({duration(hours * 3600)} of one worker)"
    yield "cost", "pass --gpu-price" if estimate.cost is None else f"{estimate.cost:,.2f}"
    yield "rate", f"{rounded(estimate.tokens_per_second)} tokens a second, {estimate.rate_source}"
    if not forecast.rate.is_measured:
        yield "", "After `shardtok run --limit 4` on your GPU, this uses its measured rate."
