"""Compares the inputs with the output, from listings. Nothing here writes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pipeline.errors import StorageError, UsageError
from pipeline.execution.identity import dataset_for, shards_of, stored_dataset
from pipeline.execution.task import Task
from pipeline.output.ledger import Ledger, Pending
from pipeline.output.survey import Survey, in_parallel, take_survey
from pipeline.shards.naming import Shard, is_excluded, name_clash, name_of, source_of
from pipeline.storage import Storage, join, parent, protocol, redact


@dataclass(frozen=True)
class Plan:
    survey: Survey
    """Its ledger has every shard that is not done as pending."""
    todo: Sequence[Shard]
    """In the order of work, within `--limit`."""
    why: Mapping[str, str]
    """For each shard to do: new, changed, missing, damaged or failed."""
    unsure: Sequence[Shard] = ()
    """Done, but their inputs have a new version of the old size. Only a checksum can tell."""
    absent: Collection[str] = ()
    """Asked for, not done, and without an input. They have failed already."""


def make_plan(task: Task) -> Plan:
    stored = stored_dataset(task)
    if stored is None:
        dataset = dataset_for(task, None)
        return compare(task, Survey(task.output, dataset, Ledger(), {}, {}, set(), []))
    try:
        survey = take_survey(task.output, stored)
    except StorageError as error:
        raise UsageError(f"bad output: {error}") from None
    dataset = dataset_for(task, stored if survey.ledger.done else None)
    if dataset.input_root != stored.input_root and not survey.ledger.done:
        # Names below another root mean nothing. Those with files stay, until these are removed.
        pending = survey.ledger.pending
        survey.ledger.pending = {name: pending[name] for name in survey.files if name in pending}
    return compare(task, replace(survey, dataset=dataset), dataset.input_root != stored.input_root)


def compare(task: Task, survey: Survey, moved: bool = False, changed: Collection[str] = ()) -> Plan:
    """`changed` are the shards whose inputs were found to have another checksum."""
    ledger, root = survey.ledger, survey.dataset.input_root
    shards = {shard.name: shard for shard in shards_of(task, root)}
    if moved and ledger.done and shards.keys().isdisjoint(ledger.done):
        raise UsageError(
            f"--input-moved says that the corpus now lies at {root}, but none of the shards that "
            f"{task.output} has, such as {min(ledger.done)}, is there. Pass the folder that now "
            "holds it as --input-root."
        )
    absent = _account_for_others(task, survey, shards)
    waiting, unsure = [], []
    for name, shard in shards.items():
        tally, pending = ledger.done.get(name), ledger.pending.get(name)
        if tally and (pending is None or pending.why == "changed"):
            ledger.pending.pop(name, None)
            same_file = tally.source == shard.source and tally.input_size == shard.file.size
            if same_file and name not in changed:
                if tally.input_version != shard.file.version:
                    unsure.append(shard)
                continue
            pending = Pending(shard.source, "changed")
        ledger.pending[name] = replace(pending or Pending("", "new"), source=shard.source)
        waiting.append(shard)
    why = {shard.name: ledger.pending[shard.name].why for shard in waiting}
    todo = _limit(waiting, why, task.options.limit)
    # Large shards first keep the end short. Earlier failures last cannot stop the rest.
    todo.sort(key=lambda shard: (why[shard.name] == "failed", -shard.file.size))
    return Plan(survey, todo, {shard.name: why[shard.name] for shard in todo}, unsure, absent)


def _account_for_others(task: Task, survey: Survey, shards: Mapping[str, Shard]) -> list[str]:
    """Brings the ledger up to date on shards that are not among the input's files."""
    ledger, root, exclude = survey.ledger, survey.dataset.input_root, task.options.exclude
    known = {name: pending.source for name, pending in ledger.pending.items()}
    known |= {name: tally.source for name, tally in ledger.done.items()}
    others = {
        name: source
        for name, source in known.items()
        if name not in shards or shards[name].source != source
    }
    missing = {source for url in task.inputs.missing if (source := source_of(url, root))}
    gone = missing | removed_inputs(root, set(others.values()) - missing, task.input_storage)
    ledger.input_gone = set()
    for name, source in others.items():
        excluded = is_excluded(source, exclude)
        if name in shards:
            if name in ledger.done and source not in gone and not excluded:
                raise name_clash(source, shards[name].source)
            continue
        if (excluded or source in gone) and (name in ledger.done or name not in survey.files):
            ledger.pending.pop(name, None)
        if source in gone and name in ledger.done:
            ledger.input_gone.add(name)
    absent = []
    for source in sorted(missing):
        name = name_of(source)
        if name not in ledger.done and name not in shards and not is_excluded(source, exclude):
            detail = f"{join(root, source)} does not exist; restore it, or pass --exclude"
            ledger.pending[name] = Pending(source, "failed", "missing_shard", detail)
            absent.append(name)
    return absent


def removed_inputs(root: str, sources: Collection[str], storage: Storage) -> set[str]:
    """Those that a listing of their folder lacks. What cannot be listed is not called removed."""
    if protocol(root) in ("http", "https"):
        return set()

    def list_folder(folder: str) -> tuple[str, set[str] | None]:
        with suppress(StorageError):
            return folder, {redact(file.url) for file in storage.list(folder, deep=False).values()}
        return folder, None

    urls = {source: join(root, source) for source in sources}
    listings = dict(in_parallel(list_folder, set(map(parent, urls.values()))))
    return {
        source
        for source, url in urls.items()
        if (listing := listings[parent(url)]) is not None and url not in listing
    }


def _limit(shards: list[Shard], why: Mapping[str, str], limit: int | None) -> list[Shard]:
    if limit is None or limit >= len(shards):
        return shards
    untried = [shard for shard in shards if why[shard.name] != "failed"]
    failed = [shard for shard in shards if why[shard.name] == "failed"]
    return _spread(untried, limit) + _spread(failed, limit - len(untried))


def _spread(shards: list[Shard], most: int) -> list[Shard]:
    count = min(most, len(shards))
    return [shards[(2 * index + 1) * len(shards) // (2 * count)] for index in range(count)]
