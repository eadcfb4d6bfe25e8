"""What `shardtok run` does on the driver besides planning: removals, reuse, and its lists."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from pipeline.errors import UsageError
from pipeline.execution.task import Hooks, Task
from pipeline.filters.removals import REMOVED, Removals
from pipeline.filters.selection import unmatched_entries
from pipeline.filters.takedown import begin_removal, finish_removal
from pipeline.output.manifest import Manifest, find_manifest, sources_of
from pipeline.output.probe import read_probe
from pipeline.output.state import OutputState, read_state
from pipeline.output.summary import Summary
from pipeline.output.table import read_table
from pipeline.output.writer import OutputWriter
from pipeline.shards.naming import Shard
from pipeline.threads import in_parallel
from pipeline.tokenize.donors import Donor, needs_encoder
from pipeline.tokenize.worker import WorkerConfig, open_worker
from pipeline.wording import some

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunHooks(Hooks):
    config: WorkerConfig
    reused: Sequence[OutputState]
    """The outputs of `--reuse`."""

    def before_planning(self, writer: OutputWriter) -> None:
        """Takes over the removals of `--reuse`, and finishes one that a kill cut short."""
        manifest = find_manifest(writer.output)
        if self.reused:
            self._adopt_removals(writer, manifest)
        if manifest and (left := finish_removal(writer, manifest)):
            log.warning("Removed samples may remain in %s, until they are redone.", some(left))

    def outdated(self, state: OutputState, shards: Collection[str]) -> Set[str]:
        if not self.config.job.add_tables:
            return set()

        def lacks_table(name: str) -> bool:
            return not read_table(state.output, name, state.ledger.done[name].table_sha256)

        names = list(shards)
        return {n for n, lacks in zip(names, in_parallel(lacks_table, names), strict=True) if lacks}

    def for_shards(self, task: Task, state: OutputState, shards: Sequence[Shard]) -> Task:
        if state.ledger.counts()["removed"] and not Removals.read(state.output):
            raise UsageError(
                f"{state.output} has lost {REMOVED}, so a run could bring removed samples back. "
                "Restore that folder, or run each `shardtok remove` again."
            )
        job, recipe, earlier = self.config.job, task.manifest.recipe, [state, *self.reused]
        donors = [Donor.of(each, shards) for each in earlier]
        for donor in donors[1:]:
            if not donor.receipts:
                log.warning(
                    "--reuse %s has no shard with a name such as %s, so nothing is reused from it. "
                    "Names are relative to --input-root.",
                    donor.output,
                    shards[0].name,
                )
        wants_gpu = any(needs_encoder(shard, job, recipe, earlier) for shard in shards)
        if not wants_gpu:
            log.info("Every id can be reused, so this run asks for no GPU.")
        has_donors = all(any(shard.name in each.receipts for each in donors) for shard in shards)
        standby = not wants_gpu or (has_donors and job.gpus_per_worker == 0)
        probe = read_probe(state.output, state.manifest.fingerprint) if standby else None
        config = replace(self.config, donors=donors, standby=standby, probe=probe)
        return replace(task, open_worker=partial(open_worker, config), wants_gpu=wants_gpu)

    def conclude(self, summary: Summary, state: OutputState) -> Summary:
        return replace(summary, unmatched=unmatched_entries(state, self.config.selection.entries))

    def _adopt_removals(self, writer: OutputWriter, manifest: Manifest | None) -> None:
        own = removals = Removals.read(writer.output)
        for other in self.reused:
            removals |= Removals.read(other.output)
            for source, _ in sources_of(other.output, other.manifest):
                removals |= Removals.read(source)
        if len(removals) == len(own):
            return
        if manifest is None:
            removals.store(writer)
        else:
            state = read_state(writer.output, manifest)
            begin_removal(state, writer, removals, state.ledger.done)
