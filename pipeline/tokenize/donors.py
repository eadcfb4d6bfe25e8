"""Where a shard looks for earlier work, and whether that leaves anything for an encoder to do.

It looks in the shard that it replaces, and in those of its name in the outputs of `--reuse`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UsageError
from pipeline.filters.takedown import StoredShard
from pipeline.job.options import Job
from pipeline.output.layout import Output
from pipeline.output.ledger import LedgerEntry
from pipeline.output.manifest import Manifest, read_manifest
from pipeline.output.state import OutputState, read_receipt, read_state
from pipeline.output.table import read_table
from pipeline.shards.naming import Shard
from pipeline.tokenize.reuse import DECIDES_CLIP, DECIDES_IDS, agree, rules_of, swaps_passes

LIMITS = frozenset({"allow_truncated", "max_member_mb", "max_megapixels", "aspect_limit"})
"""The options that decide which images are unreadable."""
_FILTERS = ("where", "keep", "omit", "by", "filter", "min_side", "max_aspect")
_CHOOSE_NO_IMAGE = {"views", "keep_images", "min_clip_score", *_FILTERS, *DECIDES_CLIP[1:]}


@dataclass(frozen=True)
class Donor:
    """An output whose finished shards a run may take ids from."""

    output: Output
    manifest: Manifest
    receipts: Mapping[str, str]
    """The key of each such shard's receipt."""

    @classmethod
    def of(cls, state: OutputState, shards: Sequence[Shard]) -> Donor:
        done = state.ledger.done
        keys = {shard.name: done[shard.name].key for shard in shards if shard.name in done}
        return cls(state.output, state.manifest, keys)

    def open(self, name: str) -> StoredShard | None:
        if name not in self.receipts:
            return None
        if not (receipt := read_receipt(self.output, name, self.receipts[name])):
            return None
        table = read_table(self.output, name, receipt.table_sha256)
        tar = self.output.storage.stat(self.output.path(name))
        return StoredShard(self.output, self.manifest, receipt, tar, table)


def read_reused(job: Job, output: Output, recipe: Mapping[str, Any]) -> list[OutputState]:
    """The outputs of `--reuse`. One that can give nothing is refused."""
    states = []
    for other in (output.beside(url) for url in job.reuse):
        if other.url == output.url:
            continue
        manifest = read_manifest(other, "tokens")
        has_scores = "clip" in recipe and agree(manifest.recipe, recipe, DECIDES_CLIP[:2])
        if not has_scores and not agree(manifest.recipe, recipe, DECIDES_IDS):
            raise UsageError(
                f"--reuse {other} was written with another model, encoder or --latents, so nothing "
                "in it can be reused. Leave it out."
            )
        states.append(read_state(other, manifest))
    return states


def needs_encoder(
    shard: Shard, job: Job, recipe: Mapping[str, Any], earlier: Sequence[OutputState]
) -> bool:
    """False only if finished shards of the very same input have all that this one will hold."""
    views, is_scored = rules_of(recipe), "clip" not in recipe
    for state in earlier:
        entry, theirs = state.ledger.done.get(shard.name), state.manifest.recipe
        if entry and _has_every_image(entry, theirs, shard, job, recipe):
            views -= rules_of(theirs)
            is_scored |= agree(theirs, recipe, DECIDES_CLIP) and bool(
                state.own_table(shard.name) or not entry.counts.get("filtered:clip_score")
            )
    return bool(views) or not is_scored


def _has_every_image(
    entry: LedgerEntry, theirs: Mapping[str, Any], shard: Shard, job: Job, ours: Mapping[str, Any]
) -> bool:
    if (entry.input_size, entry.input_version) != (shard.file.size, shard.file.version):
        return False
    if not agree(theirs, ours, list({*theirs, *ours} - _CHOOSE_NO_IMAGE)):
        return False
    settings, counts = entry.settings, entry.counts
    if not agree(settings, job.model_dump(include=set(LIMITS)), list(LIMITS)):
        return False
    if not entry.table_sha256 and swaps_passes(settings):
        return False
    if counts.get("filtered:clip_score") and not (
        agree(theirs, ours, DECIDES_CLIP[:2])
        and ours.get("min_clip_score", -1) >= theirs["min_clip_score"]
    ):
        return False
    by_rules = counts.get("filtered", 0) - counts.get("filtered:clip_score", 0)
    return not by_rules or agree(theirs, ours, [key for key in _FILTERS if key in theirs])
