"""A pack's figures, and one of its sequences as an example."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from pipeline.errors import NotFoundError, ReplacedError, ShardError
from pipeline.output.codec import PackedSequence
from pipeline.output.reader import open_shard
from pipeline.output.state import OutputState
from pipeline.tools.report.sampling import draw
from pipeline.tools.show.sequence import ShownSequence, load_detokenizer


@dataclass(frozen=True)
class Sequences:
    count: int
    length: int
    padding_share: float
    arrangement: tuple[str, str]
    """The option that laid the samples out, and its value."""
    example: ShownSequence | None
    problem: str | None
    """Why the example's text is shown as ids."""


def sequences_of(state: OutputState) -> Sequences:
    recipe, counts, done = state.manifest.recipe, state.ledger.counts(), state.ledger.done
    option = next(key for key in ("chat", "interleave", "layout") if recipe.get(key))
    value = recipe[option]
    detokenizer, example = load_detokenizer(state.manifest), None
    for shard in draw((s for s in done if done[s].counts.get("sequences")), 1):
        with (
            suppress(NotFoundError, ReplacedError, ShardError, ValueError, KeyError, StopIteration),
            open_shard(state, shard) as reader,
        ):
            first = next(iter(reader))
            example = detokenizer.show(shard, first.key, PackedSequence.decode(first.fields))
    return Sequences(
        count=counts["sequences"],
        length=recipe["length"],
        padding_share=counts["padding"] / (counts["padding"] + counts["tokens"] or 1),
        arrangement=(option, value if isinstance(value, str) else ",".join(value)),
        example=example,
        problem=detokenizer.problem,
    )
