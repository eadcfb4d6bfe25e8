"""What a shard to do could reuse, judged by the sample tables of the finished ones of its name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from pipeline.execution.task import Task
from pipeline.output.receipt import Receipt
from pipeline.output.state import OutputState
from pipeline.output.table import SampleRow, listed_rows, read_table
from pipeline.shards.naming import Shard
from pipeline.storage import Storage
from pipeline.tokenize.reuse import DECIDES_CLIP, DECIDES_IDS, agree, image_id, rules_of

MOST_HASHED_BYTES = 32 << 20
"""A larger input with a new version counts as changed, where its shard has no table."""


@dataclass
class EarlierShard:
    views: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """By `image_id`, the rules of the views under which an image has ids."""
    scores: dict[tuple[str, str | None], float] = field(default_factory=dict)
    """By `image_id` and the hash of the caption."""
    untabled: list[tuple[Set[str], Set[str]]] = field(default_factory=list)
    """For each shard of the same input that has no table: its rules, and the keys it left out."""

    def rules_for(self, key: str, image: str) -> Set[str]:
        by_place = (rules for rules, left_out in self.untabled if key not in left_out)
        return self.views.get(image, set()).union(*by_place)

    def add(self, row: SampleRow, rules: Set[str], has_scores: bool) -> None:
        if not row.sha256 or row.is_dropped:
            return
        image = image_id(row.sha256, row.page)
        if row.status == "written":
            self.views[image] |= rules
        if has_scores and row.clip_score is not None:
            self.scores[image, row.caption_sha256] = row.clip_score


def read_earlier(
    task: Task, outputs: Sequence[OutputState], allow_truncated: bool, shard: Shard
) -> EarlierShard:
    earlier, recipe = EarlierShard(), task.manifest.recipe
    for state in outputs:
        receipt = state.receipt(shard.name) if shard.name in state.ledger.done else None
        if not receipt or (receipt.settings.get("allow_truncated") and not allow_truncated):
            continue
        theirs = state.manifest.recipe
        rules = rules_of(theirs) if agree(theirs, recipe, DECIDES_IDS) else set()
        table = read_table(state.output, shard.name, receipt.table_sha256)
        if table and table.has_hashes:
            for row in (row for rows in table.samples for row in rows):
                earlier.add(row, rules, agree(theirs, recipe, DECIDES_CLIP[:2]))
        elif _is_same_input(shard, receipt, task.input_storage):
            earlier.untabled.append((rules, {row.key for row in listed_rows(receipt)}))
    return earlier


def _is_same_input(shard: Shard, receipt: Receipt, inputs: Storage) -> bool:
    file = shard.file
    return file.size == receipt.input_size and (
        file.version == receipt.input_version
        or (file.size <= MOST_HASHED_BYTES and inputs.sha256(file) == receipt.input_sha256)
    )
