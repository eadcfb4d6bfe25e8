"""Recognises files that were only copied or touched, by their checksums, so that none is redone."""

from __future__ import annotations

import logging
from dataclasses import replace

from pipeline.errors import ReplacedError, StorageError, UsageError
from pipeline.execution.listings import Listings
from pipeline.output.ledger import LedgerEntry, Pending
from pipeline.output.receipt import output_version
from pipeline.output.state import OutputState
from pipeline.output.writer import OutputWriter
from pipeline.storage import Entry, Storage
from pipeline.threads import in_parallel
from pipeline.wording import counted

log = logging.getLogger(__name__)


def recognise_copies(listings: Listings, inputs: Storage, writer: OutputWriter) -> Listings:
    """Hashes each file with a new version and its old size, and returns listings with the results.

    An unchanged shard gets its new receipt at once, so an interrupted run loses none of this work.
    """
    state, unsure = listings.state, listings.unsure_inputs()
    names = sorted(n for n in unsure.keys() | state.copied if not _is_redone_anyway(n, listings))
    if not names:
        return listings
    log.info("Hashing %s with a new version and the old size.", counted(len(names), "shard"))

    def renew(name: str) -> LedgerEntry | Pending:
        return _renew(name, unsure[name].file if name in unsure else None, state, inputs, writer)

    done, pending, rewritten = dict(state.ledger.done), dict(state.ledger.pending), set()
    for name, result in zip(names, in_parallel(renew, names), strict=True):
        if isinstance(result, LedgerEntry):
            done[name] = result
        elif result.why == "changed":
            rewritten.add(name)
        else:
            del done[name]
            pending[name] = result
    ledger = replace(state.ledger, done=done, pending=pending)
    return replace(listings, state=replace(state, ledger=ledger), rewritten=rewritten)


def _is_redone_anyway(name: str, listings: Listings) -> bool:
    pending, shard = listings.state.ledger.pending.get(name), listings.shards.get(name)
    if pending and pending.why != "changed":
        return True
    return shard is not None and listings.input_changed(shard)


def _renew(
    name: str, new_input: Entry | None, state: OutputState, inputs: Storage, writer: OutputWriter
) -> LedgerEntry | Pending:
    entry, receipt, files = state.ledger.done[name], state.receipt(name), state.files.get(name, {})
    if new_input and not (receipt and receipt.input_sha256 == _checksum(new_input, inputs)):
        return Pending(entry.source, "changed")
    if receipt is None or (
        name in state.copied and state.output.storage.sha256(*files.values()) != entry.output_sha256
    ):
        return Pending(entry.source, "damaged")
    renewed = replace(
        receipt,
        input_version=new_input.version if new_input else receipt.input_version,
        output_version=output_version(files),
    )
    return writer.put_receipt(renewed, state.manifest.fingerprint)


def _checksum(file: Entry, inputs: Storage) -> str | None:
    try:
        return inputs.sha256(file)
    except ReplacedError:
        return None
    except StorageError as error:
        # An unreadable input may be unchanged, so its output must not be removed for this.
        raise UsageError(f"bad input: {error}") from None
