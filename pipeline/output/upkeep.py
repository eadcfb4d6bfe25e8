"""The changes that the holder of the lease makes to an output, apart from committing shards."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from pipeline.output.commit import put_receipt
from pipeline.output.index import write_indexes
from pipeline.output.layout import DATASET
from pipeline.output.ledger import Pending
from pipeline.output.receipt import output_version, receipt_path
from pipeline.output.records import to_json
from pipeline.output.survey import Survey, in_parallel
from pipeline.storage import Entry

Guard = Callable[[], None]


def publish(survey: Survey, guard: Guard) -> None:
    """Saves `dataset.json`, the ledger and the indexes, where they are out of date."""
    survey.output.put_if_changed(DATASET, to_json(survey.dataset, indent=2), guard)
    survey.ledger.save(survey.output, guard)
    write_indexes(survey.output, survey.dataset, survey.ledger, guard)


def withdraw(survey: Survey, shards: Collection[str], guard: Guard) -> None:
    """Removes these shards: from the indexes, then their receipts, then their files.

    Stale receipts and the temporary files of killed processes go with them.
    """
    for shard in shards:
        survey.ledger.done.pop(shard, None)
    publish(survey, guard)
    receipts = [
        receipt_path(shard, key)
        for shard, keys in survey.receipts.items()
        for key in keys
        if shard not in survey.ledger.done or key != survey.ledger.done[shard].key
    ]
    files = [path for shard in shards for path in survey.files.pop(shard, ())]

    def remove(path: str) -> None:
        guard()
        survey.output.storage.remove(survey.output.path(path))

    for paths in (receipts, files + survey.leftovers):
        list(in_parallel(remove, paths))


def recognise_copy(survey: Survey, shard: str, same_input: Entry | None, guard: Guard) -> None:
    """Gives a receipt the new versions of files whose bytes are unchanged.

    `same_input` is the input, if it has a new version and was found to have the old checksum.
    """
    output, ledger, files = survey.output, survey.ledger, survey.files.get(shard, {})
    old, receipt = ledger.done[shard], survey.receipt(shard)
    if receipt is None or (
        shard in survey.copied and output.storage.sha256(*files.values()) != old.output_sha256
    ):
        del ledger.done[shard]
        ledger.pending[shard] = Pending(old.source, "damaged")
        return
    receipt = replace(
        receipt,
        input_version=same_input.version if same_input else receipt.input_version,
        output_version=output_version(files),
    )
    ledger.done[shard] = put_receipt(output, survey.dataset.fingerprint, receipt, guard)
