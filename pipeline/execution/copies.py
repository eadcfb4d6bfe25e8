"""Recognises inputs by their checksums, so that no copied, renamed or returned one is redone."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pipeline.errors import ReplacedError, StorageError, UsageError
from pipeline.execution.compatibility import refuse_other_corpus
from pipeline.execution.listings import Listings, Match
from pipeline.output.ledger import LedgerEntry
from pipeline.output.receipt import Receipt, output_version
from pipeline.output.recovery import receipt_of, renew_receipts
from pipeline.output.state import OutputState
from pipeline.output.trash import TrashedShard, trash_id, trashed_receipt
from pipeline.output.writer import OutputWriter
from pipeline.shards.naming import Shard
from pipeline.shards.sampling import spread
from pipeline.storage import Storage
from pipeline.threads import in_parallel
from pipeline.wording import counted

log = logging.getLogger(__name__)

SPOT_CHECKS = 32
"""A corpus that moved with all its sizes and versions is not read whole, unless one differs."""


@dataclass(frozen=True)
class _Checksums:
    storage: Storage
    known: dict[str, str | None] = field(default_factory=dict)

    def of(self, shard: Shard) -> str | None:
        """None if the file is being replaced."""
        if shard.name not in self.known:
            try:
                self.known[shard.name] = self.storage.sha256(shard.file)
            except ReplacedError:
                return None
        return self.known[shard.name]

    def if_readable(self, shard: Shard) -> str | None:
        try:
            return self.of(shard)
        except StorageError:
            return None


def recognise_copies(listings: Listings, inputs: Storage, writer: OutputWriter) -> Listings:
    """Hashes the inputs that sizes and versions leave in doubt, and adds the results."""
    checksums = _Checksums(inputs)
    listings = _renew_lost_checksums(listings, checksums, writer)
    listings = _compare(listings, list(listings.unsure_inputs().values()), checksums, writer)
    if listings.is_moved:
        unread = [shard for shard in _unchanged(listings) if shard.name not in checksums.known]
        checked = _compare(listings, spread(unread, SPOT_CHECKS), checksums, writer)
        differs = checked.rewritten != listings.rewritten
        listings = _compare(checked, unread, checksums, writer) if differs else checked
    listings = replace(listings, matches=dict(_matches(listings, checksums)))
    if listings.is_moved:
        found = {shard.name for shard in _unchanged(listings)}
        found |= {match.receipt.shard for match in listings.matches.values()}
        refuse_other_corpus(listings.state, listings.shards, found)
    # What is about to be replaced goes to the trash with its receipt, so that must be readable.
    state, spare = listings.state, [n for n in listings.spare_shards() if n in listings.shards]
    unreadable = [n for n, r in zip(spare, in_parallel(state.receipt, spare), strict=True) if not r]
    return (
        replace(listings, state=renew_receipts(state, writer, unreadable))
        if unreadable
        else listings
    )


def find_matches(listings: Listings, inputs: Storage) -> Listings:
    """For `plan`, as it writes nothing: only the inputs that were renamed or have returned."""
    return replace(listings, matches=dict(_matches(listings, _Checksums(inputs))))


def _unchanged(listings: Listings) -> list[Shard]:
    done = listings.state.ledger.done
    return [
        s for name, s in listings.shards.items() if name in done and not listings.input_changed(s)
    ]


def _renew_lost_checksums(
    listings: Listings, checksums: _Checksums, writer: OutputWriter
) -> Listings:
    """A receipt rebuilt from release 0.1.0's ledger has none, until its input is read unchanged."""
    state, done = listings.state, listings.state.ledger.done
    shards = [
        shard
        for shard in _unchanged(listings)
        if (done[shard.name].input_sha256, done[shard.name].input_version)
        == ("", shard.file.version)
    ]
    if not shards:
        return listings
    log.info("Hashing %s whose checksum was lost.", counted(len(shards), "input"))

    def renew(shard: Shard) -> LedgerEntry:
        if not (sha256 := checksums.if_readable(shard)):
            return done[shard.name]
        receipt = replace(receipt_of(state, shard.name), input_sha256=sha256)
        return writer.put_receipt(receipt, state.manifest.fingerprint)

    entries = dict(zip((shard.name for shard in shards), in_parallel(renew, shards), strict=True))
    return replace(listings, state=state.with_receipts(entries))


def _compare(
    listings: Listings, shards: list[Shard], checksums: _Checksums, writer: OutputWriter
) -> Listings:
    """An unchanged shard gets its new receipt at once, so an interrupted run loses no hashing."""
    if not shards:
        return listings
    log.info("Hashing %s to check for changes.", counted(len(shards), "input"))
    state = listings.state

    def renew(shard: Shard) -> LedgerEntry | None:
        receipt = receipt_of(state, shard.name)
        try:
            if checksums.of(shard) != receipt.input_sha256:
                return None
        except StorageError as error:
            # An unreadable input may be unchanged, so it must not be redone for this.
            raise UsageError(f"bad input: {error}") from None
        if receipt.input_version == shard.file.version:
            return state.ledger.done[shard.name]
        renewed = replace(receipt, input_version=shard.file.version)
        return writer.put_receipt(renewed, state.manifest.fingerprint)

    results = dict(zip((shard.name for shard in shards), in_parallel(renew, shards), strict=True))
    same = {name: entry for name, entry in results.items() if entry}
    rewritten = {*listings.rewritten, *(results.keys() - same.keys())}
    return replace(listings, state=state.with_receipts(same), rewritten=rewritten)


def _matches(listings: Listings, checksums: _Checksums) -> Iterator[tuple[str, Match]]:
    if not (shards := listings.familiar_inputs()):
        return
    spare = _spare_work(listings, {shard.file.size for shard in shards})
    if unread := sum(shard.name not in checksums.known for shard in shards):
        log.info("Hashing %s that may have been done before.", counted(unread, "input"))

    for shard, sha256 in zip(shards, in_parallel(checksums.if_readable, shards), strict=True):
        if sha256 and (found := spare.get(sha256)):
            yield shard.name, Match(shard, *found.pop(0))


def _spare_work(
    listings: Listings, sizes: set[int]
) -> dict[str, list[tuple[Receipt, TrashedShard | None]]]:
    """By the checksum of its input: what is in the output first, then the trash, newest first."""
    state, done = listings.state, listings.state.ledger.done
    names = [name for name in listings.spare_shards() if done[name].input_size in sizes]
    # A kill can leave a shard in the trash twice, or both there and in the output.
    trash = {each.id: each for each in state.trash if each.is_whole and each.input_size in sizes}
    for name in names:
        trash.pop(trash_id(name, done[name].key), None)
    trashed = list(reversed(trash.values()))

    spare: dict[str, list[tuple[Receipt, TrashedShard | None]]] = defaultdict(list)
    for receipt in in_parallel(lambda name: receipt_of(state, name), names):
        spare[receipt.input_sha256].append((receipt, None))
    sound = in_parallel(lambda each: _sound_receipt(state, each), trashed)
    for each, found in zip(trashed, sound, strict=True):
        if found:
            spare[found.input_sha256].append((found, each))
    return spare


def _sound_receipt(state: OutputState, trashed: TrashedShard) -> Receipt | None:
    """None if the trashed shard is damaged. It is read only if it is not the file as written."""
    receipt, tar = trashed_receipt(state.output, trashed), trashed.tar
    if receipt is None or tar is None:
        return receipt
    is_same = output_version({receipt.shard: tar}) == receipt.output_version
    return receipt if is_same or state.output.storage.sha256(tar) == receipt.output_sha256 else None
