"""Takes damaged shards out of an output, so that the next run does them again."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.errors import ShardtokError
from pipeline.output.layout import META
from pipeline.output.ledger import Pending
from pipeline.output.survey import Survey, in_parallel
from pipeline.output.upkeep import Guard, withdraw
from pipeline.storage import Storage, join
from pipeline.tools.verify.books import INDEXES, Books
from pipeline.tools.verify.contents import Fault

KEPT = META + "damaged/"


def repair(books: Books, faults: Sequence[Fault], inputs: Storage, guard: Guard) -> list[str]:
    """Returns the shards of which a copy was kept, because their input is not to be seen.

    A stray file stays where it is: it may be somebody else's.
    """
    survey = books.survey
    shards = [f.name for f in faults if f.name not in INDEXES and f.reason != "stray"]
    for shard in shards:
        record = survey.ledger.done.get(shard) or survey.ledger.pending.get(shard)
        why = "damaged" if shard in survey.files else "missing"
        survey.ledger.pending[shard] = Pending(record.source if record else shard, why)

    def is_last_copy(shard: str) -> bool:
        source = join(survey.dataset.input_root, survey.ledger.pending[shard].source)
        try:
            return shard in survey.files and inputs.stat(source) is None
        except ShardtokError:
            return shard in survey.files

    kept = [s for s, last in zip(shards, in_parallel(is_last_copy, shards), strict=True) if last]
    for shard in kept:
        _keep(survey, shard, guard)
    withdraw(survey, shards, guard)
    return kept


def _keep(survey: Survey, shard: str, guard: Guard) -> None:
    output = survey.output
    for path, entry in survey.files[shard].items():
        with output.storage.open(entry) as file:
            # Only a finished shard's name may end in .tar.
            output.storage.put(output.path(f"{KEPT}{path}.damaged"), file, guard)
