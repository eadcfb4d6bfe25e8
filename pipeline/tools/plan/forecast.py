"""What a run would do now, what that would give, and what it would cost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict, cast

from pipeline.errors import StorageError, UsageError
from pipeline.execution.listings import take_listings
from pipeline.execution.plan import Plan, make_plan
from pipeline.execution.task import Task
from pipeline.job.options import Job
from pipeline.job.tools import PlanOptions
from pipeline.model.families import locate_encoder
from pipeline.output.manifest import find_manifest
from pipeline.output.records import from_mapping
from pipeline.output.summary import summarize
from pipeline.shards.naming import Shard
from pipeline.storage import Storage
from pipeline.tokenize.reading import read_options
from pipeline.tokenize.task import tokenize_task
from pipeline.tools.plan.borders import border_share
from pipeline.tools.plan.checksums import compare_checksums, unmatched
from pipeline.tools.plan.cost import ENLARGED, CostModel
from pipeline.tools.plan.estimate import Effort, Totals, estimate_totals
from pipeline.tools.plan.rates import choose_rate
from pipeline.wording import counted, some

MANY_ENLARGED = 0.25
MUCH_BORDER = 0.05


class Estimate(TypedDict):
    """Of the shards to do. `samples` are those that would be written."""

    samples: int
    skipped: int
    filtered: int
    removed: int
    tokens: int
    input_bytes: int
    output_bytes: int
    gpu_hours: float
    cost: float | None
    max_gpu_hours: float
    """If every image of the `unsure` shards has changed too."""
    max_cost: float | None
    tokens_per_second: float
    rate_source: str
    rate_is_measured: bool
    enlarged_share: float
    border_share: float
    samples_read: int
    shards_read: int


@dataclass(frozen=True)
class Forecast:
    """The keys of `shardtok plan --json`. Those before `todo` describe the output as it is."""

    output: str | None
    shards: Mapping[str, int]
    samples: Mapping[str, int]
    tokens: int
    failed: Sequence[Mapping[str, str]]
    skipped_by_reason: Mapping[str, int]
    filtered_by_reason: Mapping[str, int]
    counts: Mapping[str, int]
    settings: Mapping[str, Mapping[str, int]]
    input_gone: Sequence[str]
    todo: Mapping[str, str]
    """Why each shard is to do."""
    unsure: Sequence[str]
    """Finished shards whose input has a new version of the old size, and was not hashed."""
    restored: Sequence[str]
    """Shards whose finished work lies in the trash, or under another name."""
    no_input: Sequence[str]
    """Shards that a range or a list names, and that do not exist."""
    estimate: Estimate
    warnings: Sequence[str]


def plan(
    job: Job,
    *,
    gpu_price: float | None = None,
    gpu: str | None = None,
    tflops: float | None = None,
    tokens_per_second: float | None = None,
) -> Forecast:
    """Does what `shardtok plan` does: says what `run(job)` would do and cost, and writes nothing.

    A job that cannot start raises ShardtokError.
    """
    options = PlanOptions(
        gpu_price=gpu_price, gpu=gpu, tflops=tflops, tokens_per_second=tokens_per_second
    )
    spec = locate_encoder(job.model)
    task = tokenize_task(job, spec, read_weights=False)
    listings, unsure = compare_checksums(take_listings(task), task.input_storage)
    job = cast(Job, task.options)  # with what the output and the inputs have decided
    work = make_plan(listings, job)
    try:
        totals = _estimate(job, work.todo, task.input_storage, CostModel(job, spec))
    except StorageError as error:
        raise UsageError(f"bad --input: {error}") from None
    sums, passing = totals.sums, _passing_share(work)
    flops = sums["flops"] / sums["tokens"] if sums["tokens"] else spec.flops((32, 32)) / 1024
    precision = "fp16" if job.precision == "auto" else job.precision
    rate = choose_rate(options, work.state.ledger.done.values(), flops, precision)
    hours = sums["tokens"] * passing / rate.tokens_per_second / 3600
    at_stake = sum(work.state.ledger.done[name].counts.get("tokens", 0) for name in unsure)
    max_hours = hours + at_stake / rate.tokens_per_second / 3600
    estimate = Estimate(
        samples=round(sums["samples"] * passing),
        skipped=round(sums["skipped"]),
        filtered=round(sums["filtered"] + sums["samples"] * (1 - passing)),
        removed=round(sums["removed"]),
        tokens=round(sums["tokens"] * passing),
        input_bytes=sum(shard.file.size for shard in work.todo),
        output_bytes=round(sums["output_bytes"] * passing),
        gpu_hours=hours,
        cost=None if options.gpu_price is None else hours * options.gpu_price,
        max_gpu_hours=max_hours,
        max_cost=None if options.gpu_price is None else max_hours * options.gpu_price,
        tokens_per_second=rate.tokens_per_second,
        rate_source=rate.source,
        rate_is_measured=rate.is_measured,
        enlarged_share=sums["enlarged"] / (sums["images"] or 1),
        border_share=border_share(work.todo, task.input_storage, read_options(job)),
        samples_read=totals.samples_read,
        shards_read=totals.shards_read,
    )
    own = {
        "todo": dict(sorted(work.why.items())),
        "unsure": unsure,
        "restored": sorted(work.moves),
        "no_input": sorted(work.absent),
        "estimate": estimate,
        "warnings": [
            *_plan_warnings(task, work, unsure, unmatched(listings)),
            *_estimate_warnings(job, totals, estimate),
        ],
    }
    return from_mapping(Forecast, summarize(work.state).as_json() | own)


def _estimate(job: Job, shards: Sequence[Shard], storage: Storage, costs: CostModel) -> Totals:
    if job.input_format != "parquet":
        return estimate_totals(shards, storage, costs.cost_of, Effort())
    from pipeline.tools.plan.footers import estimate_rows

    return estimate_rows(shards, storage, read_options(job), costs.cost_of_sample, Effort())


def _passing_share(plan: Plan) -> float:
    """The share that passes the CLIP filter. Headers cannot tell, so finished shards do."""
    counts = plan.state.ledger.counts()
    written, dropped = counts["written"], counts["filtered:clip_score"]
    return written / (written + dropped) if dropped else 1.0


def _plan_warnings(task: Task, plan: Plan, unsure: Sequence[str], familiar: int) -> Iterator[str]:
    ledger = plan.state.ledger
    if copied := {*unsure, *plan.state.copied}:
        yield (
            f"Files of {counted(len(copied), 'finished shard')} have a new version of the old "
            "size. The run compares their checksums, and redoes those that differ."
        )
    if familiar:
        yield (
            f"The inputs of {counted(familiar, 'shard')} to do have the size of inputs that were "
            "done before. The run compares their checksums, and encodes only those that differ."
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
    if plan.pruned:
        yield f"--prune would move the output of {some(sorted(plan.pruned))} to the trash."


def _estimate_warnings(job: Job, totals: Totals, estimate: Estimate) -> Iterator[str]:
    if estimate["enlarged_share"] >= MANY_ENLARGED:
        yield (
            f"{estimate['enlarged_share']:.0%} of the images would be enlarged, by "
            f"{ENLARGED - 1:.0%} or more, which costs tokens and adds no detail. Choose a smaller "
            "--view or native, pass --min-side, or download larger images (img2dataset's default "
            "is 256 pixels)."
        )
    if estimate["border_share"] >= MUCH_BORDER:
        yield (
            f"About {estimate['border_share']:.0%} of the images' area is white border, which "
            "img2dataset adds by default to make them square. It costs as many tokens as the "
            "picture does. Download with img2dataset's --resize_mode keep_ratio, or no."
        )
    seen = estimate["samples"] + estimate["skipped"] + estimate["filtered"]
    if estimate["skipped"] > job.max_skipped * seen:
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
    if job.clip and totals.shards_read and not estimate["rate_is_measured"]:
        yield "The estimate leaves out CLIP's time. A trial run with --limit 4 measures it."
