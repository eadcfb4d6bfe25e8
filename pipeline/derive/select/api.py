"""`pipeline.select`, and the task that it gives the executor."""

from __future__ import annotations

from collections.abc import Collection, Set
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from pipeline.derive.location import open_output
from pipeline.derive.result import DeriveResult
from pipeline.derive.select.rules import Rules
from pipeline.derive.select.selector import INHERITED_SETTINGS, Selector
from pipeline.derive.select.survey import check_rules, find_duplicates
from pipeline.derive.source import SourceOutput
from pipeline.execution.driver import OnProgress, OnWait, execute
from pipeline.execution.task import Hooks, Task
from pipeline.filters.selection import unmatched_entries
from pipeline.filters.takedown import finish_removal
from pipeline.job.select import SelectOptions
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest, find_manifest
from pipeline.output.state import OutputState, read_state
from pipeline.output.summary import Summary
from pipeline.output.writer import OutputWriter
from pipeline.shards.naming import is_excluded


def select(
    output: str | PathLike[str],
    *,
    to: str | PathLike[str],
    where: str | None = None,
    keep: str | PathLike[str] | None = None,
    omit: str | PathLike[str] | None = None,
    by: str | None = None,
    dedup: str | None = None,
    join: str | PathLike[str] | None = None,
    holdout: float | None = None,
    split: str | None = None,
    on_progress: OnProgress | None = None,
    on_wait: OnWait = lambda what: None,
    **execution: Any,
) -> DeriveResult:
    """Does what `shardtok select` does. `execution` has its other flags, such as `workers=8`.

    Shards that failed are in the result. A job that cannot start raises ShardtokError.
    """
    lists = {"where": where, "keep": keep, "omit": omit, "by": by}
    options = SelectOptions(
        to=to, dedup=dedup, join=join, holdout=holdout, split=split, **lists, **execution
    )
    source, _ = open_output(output, options.storage_options)
    summary = execute(select_task(source, options), on_progress, on_wait)
    return DeriveResult(summary, unmatched=summary.unmatched)


def select_task(output: Output, options: SelectOptions) -> Task:
    source = SourceOutput.open(output, "tokens", options)
    state = read_state(output, source.manifest)
    done = state.ledger.done
    names = sorted(
        n for n in source.files.keys() & done.keys() if not is_excluded(n, options.exclude)
    )
    rules = Rules.open(options, source.to)
    check_rules(state, names, rules)
    duplicates = find_duplicates(state, names, rules, source.to)
    tables = {name: done[name].table_sha256 for name in names if state.own_table(name)}
    settings = {
        name: {
            key: value for key, value in done[name].settings.items() if key in INHERITED_SETTINGS
        }
        for name in names
    }
    selector = Selector(output, source.to, source.manifest, rules, tables, settings, duplicates)
    # The lists may grow with the corpus, so the recipe says only that there are some.
    resolved = rules.selection.recipe | dict.fromkeys(rules.selection.entries, True)
    task = source.task("tokens", resolved | {"by": options.by}, selector.with_removals)
    return replace(
        task,
        manifest=_with_source_recipe(task.manifest, source.manifest),
        hooks=_Hooks(selector),
        attachments=[each.attachment for each in (*rules.entries.values(), duplicates) if each],
    )


def _with_source_recipe(own: Manifest, source: Manifest) -> Manifest:
    """The result names its model and its views as the source does, so every command takes it."""
    own_keys = {*SelectOptions.model_fields, "holdout_by"}
    inherited = {key: value for key, value in source.recipe.items() if key not in own_keys}
    return Manifest.new(
        "tokens",
        own.input_root,
        {**inherited, **own.recipe},
        format=2,
        codebook_size=source.codebook_size,
        models=source.models,
    )


@dataclass(frozen=True)
class _Hooks(Hooks):
    selector: Selector

    def before_planning(self, writer: OutputWriter) -> None:
        if manifest := find_manifest(writer.output):
            finish_removal(writer, manifest)

    def outdated(self, state: OutputState, shards: Collection[str]) -> Set[str]:
        done = state.ledger.done
        return {name for name in shards if done[name].revision != self.selector.revision(name)}

    def conclude(self, summary: Summary, state: OutputState) -> Summary:
        return replace(summary, unmatched=unmatched_entries(state, self.selector.rules.entries))
