"""Compares the inputs with the output, from listings. Nothing here writes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.errors import StorageError, UsageError
from pipeline.execution.identity import dataset_for, shards_of, stored_dataset
from pipeline.execution.task import Task
from pipeline.output.ledger import Ledger, Pending
from pipeline.output.survey import Survey, in_parallel, take_survey
from pipeline.shards.naming import Shard, is_excluded, name_clash, name_of, source_of
from pipeline.storage import BROKEN_LINK, Storage, below, is_local, is_web, join, parent, redact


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
    prunable: Mapping[str, str] = field(default_factory=dict)
    """The sources of shards that have an output, and no input in the folder that was searched."""


def make_plan(task: Task) -> Plan:
    stored = stored_dataset(task)
    if stored is None:
        dataset = dataset_for(task, None)
        return compare(task, Survey(task.output, dataset, Ledger(), {}, {}, set(), []))
    try:
        survey = take_survey(task.output, stored)
    except StorageError as error:
        raise UsageError(f"bad output: {error}") from None
    if task.options.input_moved and not task.input_root and _moved_deeper(task, survey):
        task = replace(task, input_root=task.inputs.root)
    dataset = dataset_for(task, stored if survey.ledger.done else None)
    shards, moved = shards_of(task, dataset.input_root), dataset.input_root != stored.input_root
    _refuse_to_overwrite(survey, shards)
    if moved and survey.ledger.done and not _recognised(survey, shards):
        raise UsageError(
            f"--input-moved says that the corpus now lies at {dataset.input_root}, but none of the "
            f"shards that {task.output} has, such as {min(survey.ledger.done)}, is there at its "
            "size. For another corpus choose another output; else name its folder as --input-root."
        )
    if moved and not survey.ledger.done:
        # Names below another root mean nothing. Those with files stay, until these are removed.
        pending = survey.ledger.pending
        survey.ledger.pending = {name: pending[name] for name in survey.files if name in pending}
    return compare(task, replace(survey, dataset=dataset))


def _recognised(survey: Survey, shards: Sequence[Shard]) -> set[str]:
    """The sources of the finished shards that these inputs match by name and size."""
    known = ((survey.ledger.done.get(shard.name), shard.file.size) for shard in shards)
    return {tally.source for tally, size in known if tally and tally.input_size == size}


def _moved_deeper(task: Task, survey: Survey) -> bool:
    """Whether the corpus moved into a folder of its old root, and was not just added to."""
    root = survey.dataset.input_root
    if not source_of(task.inputs.root, root):
        return False
    sources = _recognised(survey, shards_of(task, task.inputs.root))
    return bool(sources) and removed_inputs(root, sources, task.input_storage) == sources


def _refuse_to_overwrite(survey: Survey, shards: Sequence[Shard]) -> None:
    """A run lists its shards in the ledger before it puts one, so an unlisted file is not ours."""
    ledger = survey.ledger
    if not ledger.done and not ledger.pending:
        return
    foreign = survey.files.keys() - ledger.done.keys() - ledger.pending.keys()
    foreign -= survey.receipts.keys()
    if name := next((shard.name for shard in shards if shard.name in foreign), None):
        raise UsageError(
            f"{survey.output} holds {min(survey.files[name])}, which this output's runs did not "
            f"write, and the input {name} would overwrite it. Move it away, or pass --exclude."
        )


def compare(task: Task, survey: Survey, changed: Collection[str] = ()) -> Plan:
    """`changed` are the shards whose inputs were found to have another checksum."""
    ledger, root = survey.ledger, survey.dataset.input_root
    shards = {shard.name: shard for shard in shards_of(task, root)}
    absent, prunable = _account_for_others(task, survey, shards)
    waiting, unsure = [], []
    for name, shard in shards.items():
        tally, pending = ledger.done.get(name), ledger.pending.get(name)
        if tally and shard.file.version == BROKEN_LINK:
            continue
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
    why = {shard.name: why[shard.name] for shard in todo}
    return Plan(survey, todo, why, unsure, absent, prunable)


def _account_for_others(
    task: Task, survey: Survey, shards: Mapping[str, Shard]
) -> tuple[list[str], dict[str, str]]:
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
    ledger.input_gone, prunable = set(), {}
    searched = source_of(task.inputs.root, root)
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
        has_output = name in ledger.done or name in survey.files
        if source in gone and has_output and (not searched or below(searched, source)):
            prunable[name] = source
    absent = []
    for source in sorted(missing):
        name = name_of(source)
        if name not in ledger.done and name not in shards and not is_excluded(source, exclude):
            detail = f"{join(root, source)} does not exist; restore it, or pass --exclude"
            ledger.pending[name] = Pending(source, "failed", "missing_shard", detail)
            absent.append(name)
    return absent, prunable


def removed_inputs(
    root: str, sources: Collection[str], storage: Storage, strict: bool = False
) -> set[str]:
    """Those that a listing of their folder lacks.

    What cannot be listed is not called removed. With `strict`, that raises.
    """
    if is_web(root):
        return set()

    def list_folder(folder: str) -> tuple[str, set[str] | None]:
        if is_local(folder) and _is_behind_broken_link(folder):
            return folder, None
        with nullcontext() if strict else suppress(StorageError):
            return folder, {redact(file.url) for file in storage.list(folder, deep=False).values()}
        return folder, None

    urls = {source: join(root, source) for source in sources}
    listings = dict(in_parallel(list_folder, set(map(parent, urls.values()))))
    return {
        source
        for source, url in urls.items()
        if (listing := listings[parent(url)]) is not None and url not in listing
    }


def _is_behind_broken_link(folder: str) -> bool:
    path = Path(folder)
    return any(each.is_symlink() and not each.exists() for each in (path, *path.parents))


def _limit(shards: list[Shard], why: Mapping[str, str], limit: int | None) -> list[Shard]:
    if limit is None or limit >= len(shards):
        return shards
    untried = [shard for shard in shards if why[shard.name] != "failed"]
    failed = [shard for shard in shards if why[shard.name] == "failed"]
    return _spread(untried, limit) + _spread(failed, limit - len(untried))


def _spread(shards: list[Shard], most: int) -> list[Shard]:
    count = min(most, len(shards))
    return [shards[(2 * index + 1) * len(shards) // (2 * count)] for index in range(count)]
