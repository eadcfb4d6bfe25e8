"""Inputs with a new version and their old size. Only a checksum tells whether they changed."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from pipeline.errors import StorageError
from pipeline.execution.listings import Listings
from pipeline.storage import Storage
from pipeline.threads import in_parallel

MOST_BYTES = 1 << 30
MOST_SHARDS = 256


def compare_checksums(listings: Listings, inputs: Storage) -> tuple[Listings, list[str]]:
    """Hashes a bounded part of what a run would. Also gives the shards that are still unsure."""
    unsure = listings.unsure_inputs()
    names = sorted(unsure, key=lambda name: (unsure[name].file.size, name))[:MOST_SHARDS]
    names = names[: sum(n <= MOST_BYTES for n in accumulate(unsure[s].file.size for s in names))]

    def differs(name: str) -> bool | None:
        try:
            receipt = listings.state.receipt(name)
            return not receipt or receipt.input_sha256 != inputs.sha256(unsure[name].file)
        except StorageError:
            return None

    answers = dict(zip(names, in_parallel(differs, names), strict=True))
    rewritten = {name for name, answer in answers.items() if answer}
    still_unsure = sorted(name for name in unsure if answers.get(name) is None)
    return replace(listings, rewritten=rewritten), still_unsure
