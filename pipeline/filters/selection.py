"""`--where`, `--keep` and `--omit` together with a command's other filters, and their checks."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np

from pipeline.errors import UsageError
from pipeline.filters import SampleFilter
from pipeline.filters.candidate import TABLE_NAMES, Candidate
from pipeline.filters.expression import Where
from pipeline.filters.holdout import Holdout
from pipeline.filters.lists import EntryList, ListFilter
from pipeline.filters.user_files import UserFile
from pipeline.job.selection import SelectionOptions
from pipeline.output.attachments import Attachment
from pipeline.output.layout import Output
from pipeline.output.state import OutputState
from pipeline.output.table import read_table
from pipeline.shards.fields import decode_field
from pipeline.threads import in_parallel
from pipeline.wording import counted, some

TRIAL_SHARDS, TRIAL_SAMPLES = 16, 2000
"""A name is looked for in this many samples of this many shards, before it counts as mistyped."""
UNMATCHED_EXAMPLES = 5


class Entries(Protocol):
    """A list or a table of the user's, whose entries are numbered."""

    @property
    def attachment(self) -> Attachment: ...
    @property
    def size(self) -> int: ...
    @property
    def places(self) -> int: ...
    def unmatched(self, is_matched: np.ndarray) -> Iterator[str]: ...


@dataclass(frozen=True)
class Selection:
    lists: Sequence[ListFilter] = ()
    rules: Sequence[SampleFilter] = ()

    @classmethod
    def open(
        cls, options: SelectionOptions, output: Output, more: Iterable[SampleFilter] = ()
    ) -> Selection:
        """`output` is the one that is written. `more` are asked last."""
        where = [Where(options.where)] if options.where is not None else []
        lists = []
        for option, url in ("keep", options.keep), ("omit", options.omit):
            if url is not None:
                file = UserFile.find(f"--{option}", url, output)
                entries = EntryList.open(file, options.by or file.default_by, output)
                lists.append(ListFilter(option, entries))
        return cls(lists, [*where, *more])

    @property
    def recipe(self) -> dict[str, Any]:
        return {k: v for each in (*self.lists, *self.rules) for k, v in each.recipe.items()}

    @property
    def paths(self) -> set[str]:
        return {path for each in (*self.lists, *self.rules) for path in each.paths}

    @property
    def required(self) -> dict[str, str]:
        """The names that some sample must have, each with its flag."""
        required: dict[str, str] = {}
        for each in (*self.lists, *self.rules):
            if isinstance(each, Where):
                required |= dict.fromkeys(each.required, "--where")
            elif isinstance(each, ListFilter | Holdout):
                required |= dict.fromkeys(each.paths, "--by")
        return required

    @property
    def entries(self) -> dict[str, EntryList]:
        return {each.option: each.entries for each in self.lists}

    def __call__(self, sample: Candidate) -> str | None:
        # Every list is asked, so that an entry counts as matched whatever the sample's fate.
        reasons = [each(sample) for each in self.lists]
        return next(filter(None, reasons), None) or next(
            filter(None, (rule(sample) for rule in self.rules)), None
        )


def check_names(required: Mapping[str, str], trial: Iterable[Candidate]) -> None:
    """Refuses a name that no sample of the trial has. The trial is read only as far as needed."""
    missing = {path: flag for path, flag in required.items() if path not in TABLE_NAMES}
    seen: set[str] = set()
    count = 0
    for count, sample in enumerate(trial if missing else (), 1):
        missing = {path: flag for path, flag in missing.items() if not _has(sample, path)}
        if not missing:
            return
        if count <= 100:
            seen.update(_paths_in(sample))
    if count:
        path = min(missing)
        nearest = difflib.get_close_matches(path, seen | TABLE_NAMES, 3, cutoff=0.3)
        rare = f" For a rare field, write exists({path}) and ..." * (missing[path] == "--where")
        raise UsageError(
            f"{missing[path]} names {path}, which none of the {counted(count, 'sample')} that were "
            f"looked at has. The nearest names are {some(nearest or sorted(seen), 8)}.{rare}"
        )


def _has(sample: Candidate, path: str) -> bool:
    return sample.values(path)[0] is not None or path in _paths_in(sample)


def _paths_in(sample: Candidate) -> Iterator[str]:
    """Its fields, and the first level of its JSON objects, where a value may be null."""
    for name, data in sample.fields.items():
        yield name
        if name.lower().endswith("json") and isinstance(value := decode_field(name, data), dict):
            yield from (f"{name}.{key}" for key in value)


def unmatched_entries(state: OutputState, lists: Mapping[str, Entries]) -> dict[str, Any]:
    """By option: the `count` of entries that no finished shard has matched, and `examples`."""

    def matched_in(shard: str) -> Mapping[str, Set[int]]:
        table = read_table(state.output, shard, state.ledger.done[shard].table_sha256)
        return table.matched if table else {}

    flags = {option: np.zeros(entries.places, bool) for option, entries in lists.items()}
    for matched in in_parallel(matched_in, state.ledger.done if lists else ()):
        for option in flags.keys() & matched.keys():
            flags[option][[n for n in matched[option] if n < len(flags[option])]] = True
    report = {}
    for option, entries in lists.items():
        count = entries.size - int(np.count_nonzero(flags[option]))
        examples = islice(entries.unmatched(flags[option]), min(count, UNMATCHED_EXAMPLES))
        report[option] = {"count": count, "examples": list(dict.fromkeys(examples))}
    return report
