"""Readies an output for a run, under its lease: all that is redone or left over goes first."""

from __future__ import annotations

import logging
from collections.abc import Callable

from pipeline.errors import ReplacedError, StorageError, UsageError
from pipeline.execution.identity import dataset_for, shards_of, stored_dataset
from pipeline.execution.planning import Plan, compare, make_plan
from pipeline.execution.task import Task
from pipeline.output.ledger import Pending
from pipeline.output.survey import Survey, in_parallel
from pipeline.output.upkeep import publish, recognise_copy, withdraw
from pipeline.shards.naming import Shard, is_excluded, source_of
from pipeline.storage import protocol, redact
from pipeline.wording import counted, some

log = logging.getLogger(__name__)


def refuse_early(task: Task) -> None:
    """Finds a mistaken job before it takes a lease, so that it leaves no trace."""
    stored = stored_dataset(task)
    try:
        shards_of(task, dataset_for(task, stored).input_root)
    except UsageError:
        # Only a listing tells whether the output has a finished shard that binds it.
        make_plan(task)


def ready_output(task: Task, guard: Callable[[], None]) -> Plan:
    plan = make_plan(task)
    if plan.unsure or plan.survey.copied:
        plan = _settle_copies(task, plan, guard)
    survey, ledger = plan.survey, plan.survey.ledger
    leaving = {shard.name for shard in plan.todo} & (ledger.done.keys() | survey.files.keys())
    pruned = plan.prunable.keys() if task.options.prune else set()
    # Pending until their files are gone, so that after a kill these are still known to be ours.
    ledger.pending |= {name: Pending(plan.prunable[name], "missing") for name in pruned}
    withdraw(survey, leaving | pruned | unreceipted(survey, plan), guard)
    if pruned:
        log.info("Shards removed because their input is gone: %s.", some(sorted(pruned)))
        ledger.pending = {name: p for name, p in ledger.pending.items() if name not in pruned}
        publish(survey, guard)
    _warn(task, survey)
    return plan


def unreceipted(survey: Survey, plan: Plan) -> set[str]:
    """Our shards that were put and never committed.

    One that has lost its receipt stays until it is redone, as its input may be gone.
    """
    pending = survey.ledger.pending
    return {
        name
        for name in (survey.files.keys() & pending.keys()) - survey.ledger.done.keys()
        if name in plan.why or pending[name].why != "damaged"
    }


def _settle_copies(task: Task, plan: Plan, guard: Callable[[], None]) -> Plan:
    survey, ledger = plan.survey, plan.survey.ledger
    unsure = {shard.name: shard for shard in plan.unsure}
    names = sorted((unsure.keys() | survey.copied) - ledger.pending.keys())
    log.info("Hashing %s with a new version and the old size.", counted(len(names), "shard"))

    def settle(name: str) -> None:
        same_input = None
        if shard := unsure.get(name):
            receipt = survey.receipt(name)
            if not receipt or receipt.input_sha256 != _checksum(task, shard):
                changed.add(name)
                return
            same_input = shard.file
        recognise_copy(survey, name, same_input, guard)

    changed: set[str] = set()
    list(in_parallel(settle, names))
    return compare(task, survey, changed=changed)


def _checksum(task: Task, shard: Shard) -> str | None:
    """An input that cannot be read has not thereby changed, and must not cost its output."""
    try:
        return task.input_storage.sha256(shard.file)
    except ReplacedError:
        return None
    except StorageError as error:
        raise UsageError(f"bad input: {error}") from None


def _warn(task: Task, survey: Survey) -> None:
    inputs, root = task.inputs, survey.dataset.input_root
    if protocol(task.output.url) not in ("file", "s3"):
        log.warning("The guarantees are tested on disks and S3, and not on %s.", task.output)
    if inputs.unfinished:
        log.warning(
            "Left for the next run, as img2dataset is still writing them (no _stats.json): %s.",
            some([redact(url) for url in inputs.unfinished]),
        )
    if task.options.exclude:
        urls = [*(file.url for file in inputs.files), *inputs.missing, *inputs.unfinished]
        sources = [source_of(url, root) or "" for url in urls]
        for pattern in task.options.exclude:
            if not any(is_excluded(source, [pattern]) for source in sources):
                log.warning("--exclude %s matches no shard's name below %s.", pattern, root)
    if foreign := survey.files.keys() - survey.ledger.done.keys() - survey.ledger.pending.keys():
        log.warning(
            "%s holds files that shardtok did not write. They stay, outside the indexes: %s.",
            task.output,
            some(sorted(foreign)),
        )
