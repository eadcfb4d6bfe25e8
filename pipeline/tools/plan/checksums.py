"""Inputs of which only a checksum tells whether they are done. A run hashes all, and plan a few."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from pipeline.errors import StorageError
from pipeline.execution.copies import find_matches
from pipeline.execution.listings import Listings
from pipeline.storage import Storage
from pipeline.threads import in_parallel

MOST_BYTES = 1 << 30
MOST_SHARDS = 256


def compare_checksums(listings: Listings, inputs: Storage) -> tuple[Listings, list[str]]:
    """Also gives the finished shards that are still unsure."""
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
    listings = replace(listings, rewritten=rewritten)
    return listings if unmatched(listings) else find_matches(listings, inputs), still_unsure


def unmatched(listings: Listings) -> int:
    """The inputs that may have been renamed or have returned, if they are too many to hash."""
    sizes = [shard.file.size for shard in listings.familiar_inputs()]
    return len(sizes) if len(sizes) > MOST_SHARDS or sum(sizes) > MOST_BYTES else 0
