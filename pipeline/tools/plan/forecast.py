"""What a run would do now, what that would give, and what it would cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.errors import StorageError, UsageError
from pipeline.execution.listings import Listings, take_listings
from pipeline.execution.plan import Plan, make_plan
from pipeline.execution.task import Task
from pipeline.job.options import Job
from pipeline.job.tools import PlanOptions
from pipeline.model.families import locate_encoder
from pipeline.output.manifest import find_manifest
from pipeline.tokenize.task import tokenize_task
from pipeline.tools.plan.cost import ENLARGED, CostModel
from pipeline.tools.plan.estimate import Effort, Totals, estimate_totals
from pipeline.tools.plan.rates import Rate, measured_rate, paper_rate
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


def make_forecast(job: Job, options: PlanOptions) -> Forecast:
    spec = locate_encoder(job.model)
    task = tokenize_task(job, spec, read_weights=False)
    listings = take_listings(task)
    plan, cost_of = make_plan(listings, job), CostModel(job, spec).cost_of
    try:
        totals = estimate_totals(plan.todo, task.input_storage, cost_of, Effort())
    except StorageError as error:
        raise UsageError(f"bad --input: {error}") from None
    sums, passing = totals.sums, _passing_share(plan)
    flops = sums["flops"] / sums["tokens"] if sums["tokens"] else spec.flops((32, 32)) / 1024
    rate = measured_rate(plan.state.ledger.done.values()) or paper_rate(flops)
    hours = sums["tokens"] * passing / rate.tokens_per_second / 3600
    estimate = Estimate(
        samples=round(sums["samples"] * passing),
        skipped=round(sums["skipped"]),
        filtered=round(sums["filtered"] + sums["samples"] * (1 - passing)),
        tokens=round(sums["tokens"] * passing),
        output_bytes=round(sums["output_bytes"] * passing),
        gpu_hours=hours,
        cost=None if options.gpu_price is None else hours * options.gpu_price,
        tokens_per_second=rate.tokens_per_second,
        rate_source=rate.source,
        enlarged_share=sums["enlarged"] / (sums["images"] or 1),
        samples_read=totals.samples_read,
        shards_read=totals.shards_read,
    )
    warnings = [
        *_plan_warnings(task, listings, plan),
        *_estimate_warnings(job, totals, estimate, rate),
    ]
    return Forecast(plan, estimate, rate, warnings)


def _passing_share(plan: Plan) -> float:
    """The share that passes the CLIP filter. Headers cannot tell, so finished shards do."""
    counts = plan.state.ledger.counts()
    written, dropped = counts["written"], counts["filtered:clip_score"]
    return written / (written + dropped) if dropped else 1.0


def _plan_warnings(task: Task, listings: Listings, plan: Plan) -> Iterator[str]:
    ledger = plan.state.ledger
    if unsure := listings.unsure_inputs().keys() | plan.state.copied:
        yield (
            f"Files of {counted(len(unsure), 'finished shard')} have a new version of the old "
            "size. The run compares their checksums, and redoes those that differ."
        )
    stored = find_manifest(task.output) if ledger.done else None
    for role, model in stored.models.items() if stored else ():
        if model.get("version") != task.manifest.models.get(role, {}).get("version"):
            yield (
                f"--{role} is not the file that this output was written with. The run compares "
                "their digests, and stops if they differ."
            )
    if task.inputs.unfinished:
        yield f"Left out: {counted(len(task.inputs.unfinished), 'shard')} still being downloaded."
    if task.options.prune and ledger.input_gone:
        yield f"--prune would remove the output of {some(sorted(ledger.input_gone))}."


def _estimate_warnings(job: Job, totals: Totals, estimate: Estimate, rate: Rate) -> Iterator[str]:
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
