"""What a run would do now, what that would give, and what it would cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.errors import StorageError, UsageError
from pipeline.execution.planning import Plan, make_plan
from pipeline.execution.task import Task
from pipeline.execution.tokenizing import token_task
from pipeline.job.options import Job
from pipeline.model.source import locate_model
from pipeline.tools.plan.rates import Rate, measured_rate, paper_rate
from pipeline.tools.plan.sampling import Effort, Totals, estimate_totals
from pipeline.tools.plan.weighing import ENLARGED, Scales
from pipeline.wording import counted, some

MANY_ENLARGED = 0.25


@dataclass(frozen=True)
class Estimate:
    """Of the shards to do. `samples` are those that would be written."""

    samples: int
    skipped: int
    filtered: int
    tokens: int
    output_bytes: int
    gpu_hours: float
    cost: float | None
    tokens_per_second: float
    rate_source: str
    enlarged_share: float
    samples_read: int
    shards_read: int


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    estimate: Estimate
    rate: Rate
    warnings: list[str]


def make_forecast(job: Job, gpu_price: float | None) -> Forecast:
    task = token_task(job, read_weights=False)
    plan, config = make_plan(task), locate_model(job.model).config
    try:
        totals = estimate_totals(plan.todo, task.input_storage, Scales(job, config).weigh, Effort())
    except StorageError as error:
        raise UsageError(f"bad --input: {error}") from None
    sums, passing = totals.sums, _passing_share(plan)
    flops = sums["flops"] / sums["tokens"] if sums["tokens"] else config.flops(1024) / 1024
    rate = measured_rate(plan.survey.ledger.done.values()) or paper_rate(flops)
    hours = sums["tokens"] * passing / rate.tokens_per_second / 3600
    estimate = Estimate(
        samples=round(sums["samples"] * passing),
        skipped=round(sums["skipped"]),
        filtered=round(sums["filtered"] + sums["samples"] * (1 - passing)),
        tokens=round(sums["tokens"] * passing),
        output_bytes=round(sums["output_bytes"] * passing),
        gpu_hours=hours,
        cost=None if gpu_price is None else hours * gpu_price,
        tokens_per_second=rate.tokens_per_second,
        rate_source=rate.source,
        enlarged_share=sums["enlarged"] / (sums["images"] or 1),
        samples_read=totals.samples_read,
        shards_read=totals.shards_read,
    )
    warnings = [
        *_doubts_of_plan(job, task, plan),
        *_doubts_of_estimate(job, totals, estimate, rate),
    ]
    return Forecast(plan, estimate, rate, warnings)


def _passing_share(plan: Plan) -> float:
    """No header tells a CLIP score, so the finished shards must."""
    tallies = plan.survey.ledger.done.values()
    dropped = sum(tally.counts.get("filtered:clip_score", 0) for tally in tallies)
    written = sum(tally.counts.get("written", 0) for tally in tallies)
    return written / (written + dropped) if dropped else 1.0


def _doubts_of_plan(job: Job, task: Task, plan: Plan) -> Iterator[str]:
    ledger = plan.survey.ledger
    if unsure := {shard.name for shard in plan.unsure} | plan.survey.copied:
        yield (
            f"Files of {counted(len(unsure), 'finished shard')} have a new version of the old "
            "size. The run compares their checksums, and redoes those that differ."
        )
    stored = task.output.find_dataset() if ledger.done else None
    for role, model in stored.models.items() if stored else ():
        if model.get("version") != task.models.get(role, {}).get("version"):
            yield (
                f"--{role} is not the file that this output was written with. The run compares "
                "their digests, and stops if they differ."
            )
    if task.inputs.unfinished:
        yield f"Left out: {counted(len(task.inputs.unfinished), 'shard')} still being downloaded."
    if job.prune and ledger.input_gone:
        yield f"--prune would remove the output of {some(sorted(ledger.input_gone))}."


def _doubts_of_estimate(job: Job, totals: Totals, estimate: Estimate, rate: Rate) -> Iterator[str]:
    if estimate.enlarged_share >= MANY_ENLARGED:
        yield (
            f"{estimate.enlarged_share:.0%} of the images would be enlarged, by "
            f"{ENLARGED - 1:.0%} or more, which costs tokens and adds no detail. Choose a smaller "
            "--view or native, pass --min-side, or download larger images (img2dataset's default "
            "is 256 pixels)."
        )
    if estimate.skipped > job.max_skipped * (
        estimate.samples + estimate.skipped + estimate.filtered
    ):
        yield "More samples would be skipped than --max-skipped allows. A trial run says why."
    if totals.unreadable:
        shard, cause = min(totals.unreadable.items())
        yield (
            f"The estimate leaves out {counted(len(totals.unreadable), 'shard')} that cannot be "
            f"read, such as {shard}: {cause}."
        )
    if totals.from_beginnings:
        yield (
            f"Only the beginning of {counted(totals.from_beginnings, 'compressed or web shard')} "
            "was read. The estimate is off if the rest differs, as when samples are sorted by size."
        )
    if job.clip and totals.shards_read and not rate.is_measured:
        yield "The estimate leaves out CLIP's time and its filter, until a run with --limit."
