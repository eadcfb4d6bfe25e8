"""The steps of `shardtok verify`, in order."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from pipeline.output.layout import Output
from pipeline.output.lease import current_holder, hold_lease
from pipeline.output.survey import Survey, in_parallel
from pipeline.storage import Storage
from pipeline.tools.verify.books import INDEXES, Books
from pipeline.tools.verify.contents import Fault, check_shard
from pipeline.tools.verify.recompute import Agreement, find_model, recompute
from pipeline.tools.verify.repair import repair

Progress = Callable[[float, float, str], None]


@dataclass(frozen=True)
class Verdict:
    survey: Survey
    checked: int
    faults: list[Fault]
    agreement: Agreement | None
    kept: list[str] = field(default_factory=list)

    @property
    def damaged(self) -> list[str]:
        return sorted(fault.name for fault in self.faults if fault.name not in INDEXES)


def verify_output(
    output: Output,
    inputs: Storage,
    *,
    samples: int = 0,
    model: str | None = None,
    repairing: bool = False,
    progress: Progress = lambda done, total, note: None,
) -> Verdict:
    """`samples` are tokenized again. Without `repairing` it writes nothing, and takes no lease."""
    dataset = output.dataset()
    source = find_model(output, dataset, model) if samples else None
    mid_run = current_holder(output) is not None
    with hold_lease(output) if repairing else nullcontext() as lease:
        books = Books.read(output)
        done = dict(books.survey.ledger.done)
        faults = books.faults(mid_run) + _check_contents(books.survey, progress)
        agreement = None
        if source:
            unsound = {fault.name for fault in faults}
            sizes = {s: tally.counts.get("written", 0) for s, tally in done.items()}
            sizes = {shard: size for shard, size in sizes.items() if shard not in unsound}
            agreement = recompute(books.survey, sizes, samples, source, inputs, progress)
            faults += agreement.faults
        if lease:
            kept = repair(books, faults, inputs, lease.check)
            return Verdict(books.survey, len(done), faults, agreement, kept)
    return Verdict(books.survey, len(done), _confirm(books, faults, mid_run), agreement)


def _check_contents(survey: Survey, progress: Progress) -> list[Fault]:
    faults, shards = [], sorted(survey.ledger.done)
    for number, fault in enumerate(in_parallel(partial(check_shard, survey), shards), 1):
        progress(number, len(shards), f"{number:,} of {len(shards):,} shards read")
        if fault:
            faults.append(fault)
    return faults


def _confirm(first: Books, faults: list[Fault], mid_run: bool) -> list[Fault]:
    """Damage stays as it is. What a live run was in the middle of has moved on by a second look."""
    if not faults:
        return []
    output = first.survey.output
    mid_run = mid_run or current_holder(output) is not None
    second = Books.read(output)
    still = {fault.name for fault in second.faults(mid_run)}
    return [
        fault
        for fault in faults
        if first.state(fault.name) == second.state(fault.name)
        and (fault.name in still or fault.name in first.survey.ledger.done)
    ]
