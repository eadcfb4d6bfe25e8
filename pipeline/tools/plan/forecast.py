"""What a run would do now, what that would give, and what it would cost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import TypedDict, cast

from pipeline.errors import StorageError, UsageError
from pipeline.execution.listings import take_listings
from pipeline.execution.plan import Plan, make_plan
from pipeline.execution.task import Task
from pipeline.filters.removals import Removals
from pipeline.job.options import Job
from pipeline.job.tools import PlanOptions
from pipeline.output.manifest import find_manifest
from pipeline.output.records import from_mapping
from pipeline.output.summary import summarize
from pipeline.tokenize.hooks import RunHooks
from pipeline.tokenize.reading import read_options
from pipeline.tokenize.task import tokenize_task
from pipeline.tools.plan.borders import border_share
from pipeline.tools.plan.checksums import compare_checksums, unmatched
from pipeline.tools.plan.cost import ENLARGED, CostModel
from pipeline.tools.plan.earlier import read_earlier
from pipeline.tools.plan.estimate import WHOLE_IMAGES, Effort, Totals, estimate_totals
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
    reused: int
    """Images that need no encoder, once for each view."""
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
    task = tokenize_task(job, read_weights=False)
    hooks = cast(RunHooks, task.hooks)
    job = hooks.config.job  # with what the output, the inputs and the encoder have decided
    listings, unsure = compare_checksums(take_listings(task), task.input_storage)
    work = make_plan(listings, job)
    try:
        totals = _sample_inputs(task, hooks, work)
    except StorageError as error:
        raise UsageError(f"bad --input: {error}") from None
    sums, done = totals.sums, work.state.ledger.done
    rate = choose_rate(options, done.values(), _flops_per_token(hooks, sums), _precision(hooks))
    at_stake = sum(done[name].counts.get("tokens", 0) for name in unsure)
    hours, max_hours = (rate.hours(sums["encoded_tokens"] + more) for more in (0, at_stake))
    price = options.gpu_price
    estimate = Estimate(
        samples=round(sums["samples"]),
        skipped=round(sums["skipped"]),
        filtered=round(sums["filtered"]),
        removed=round(sums["removed"]),
        tokens=round(sums["tokens"]),
        reused=round(sums["reused"]),
        input_bytes=sum(shard.file.size for shard in work.todo),
        output_bytes=round(sums["output_bytes"]),
        gpu_hours=hours,
        cost=None if price is None else hours * price,
        max_gpu_hours=max_hours,
        max_cost=None if price is None else max_hours * price,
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


def _sample_inputs(task: Task, hooks: RunHooks, work: Plan) -> Totals:
    job, outputs = hooks.config.job, [work.state, *hooks.reused]
    can_reuse = any(shard.name in each.ledger.done for each in outputs for shard in work.todo)
    costs = CostModel(
        job,
        hooks.config.spec,
        hooks.config.selection,
        reduce(or_, (Removals.read(each.output) for each in outputs)),
        partial(read_earlier, task, outputs, job.allow_truncated) if can_reuse else None,
        _passing_share(work),
    )
    if job.input_format != "parquet":
        effort = WHOLE_IMAGES if costs.reads_images else Effort()
        return estimate_totals(work.todo, task.input_storage, costs.cost_of, effort)
    from pipeline.tools.plan.footers import estimate_rows

    reading = read_options(job)
    return estimate_rows(work.todo, task.input_storage, reading, costs.cost_of_sample, Effort())


def _flops_per_token(hooks: RunHooks, sums: Mapping[str, float]) -> float:
    if sums["encoded_tokens"]:
        return sums["flops"] / sums["encoded_tokens"]
    return hooks.config.spec.flops((32, 32)) / 1024


def _precision(hooks: RunHooks) -> str:
    """On a GPU."""
    spec, precision = hooks.config.spec, hooks.config.job.precision
    return spec.gpu_precision if precision == "auto" else precision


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
    manifests = {"this output": stored} if stored else {}
    manifests |= {str(each.output): each.manifest for each in cast(RunHooks, task.hooks).reused}
    for name, manifest in manifests.items():
        for role, model in task.manifest.models.items():
            if manifest.models.get(role, model).get("version") != model["version"]:
                yield (
                    f"--{role} is not the file that {name} was written with. This estimate takes "
                    "its weights to be the same. The run compares their digests."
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
    if estimate["filtered"] and not estimate["samples"]:
        yield f"Of {counted(totals.samples_read, 'sample')} that were read, the filters keep none."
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
    if job.encoder and totals.shards_read and not estimate["rate_is_measured"]:
        yield (
            "The operations of your --encoder are not known, and are taken to be those of "
            "FLUX.1's VAE. A trial run with --limit 4 measures the rate."
        )
    if job.clip and totals.shards_read and not estimate["rate_is_measured"]:
        yield "The estimate leaves out CLIP's time. A trial run with --limit 4 measures it."
