"""Carries one attempt from opening the input to putting the receipt."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from pipeline.errors import NotFoundError, RefusedError, ReplacedError, ShardError
from pipeline.execution.attempt import Attempt
from pipeline.execution.task import Orders, Worker
from pipeline.output.commit import SpoolError, put_receipt
from pipeline.output.lease import Claim
from pipeline.output.ledger import Tally
from pipeline.output.receipt import Receipt, output_version
from pipeline.storage import Entry, Storage, redact
from pipeline.storage.client import OUTAGE_SECONDS


def carry_out(
    attempt: Attempt, worker: Worker, orders: Orders, node: str, ask_tracker: Callable[[], None]
) -> Tally:
    task, shard, spool = orders.task, attempt.shard, attempt.spool

    def patient(storage: Storage) -> Storage:
        return replace(storage, patience=OUTAGE_SECONDS, on_activity=attempt.beat)

    source, input_sha256 = _work(attempt, worker, patient(task.input_storage))
    output = replace(task.output, storage=patient(task.output.storage))
    claim = Claim(output, orders.lease)

    def guard() -> None:
        ask_tracker()
        claim.check()

    with attempt.timed("write"):
        output_sha256, files = spool.sha256(), spool.put(output, guard)
    seconds = {**attempt.seconds, "wall": time.monotonic() - attempt.began_at}
    receipt = Receipt(
        shard=shard.name,
        source=shard.source,
        input_size=source.size,
        input_version=source.version,
        input_sha256=input_sha256,
        output_size=spool.size,
        output_version=output_version(files),
        output_sha256=output_sha256,
        counts=attempt.counts,
        skipped=attempt.skipped,
        filtered=attempt.filtered,
        seconds={stage: round(amount, 4) for stage, amount in seconds.items()},
        settings=attempt.settings,
        histograms=attempt.histograms,
        finished_at=time.time(),
        run=orders.run,
        node=node,
    )
    with attempt.timed("write"):
        return put_receipt(output, orders.fingerprint, receipt, guard)


def _work(attempt: Attempt, worker: Worker, storage: Storage) -> tuple[Entry, str]:
    """Returns the version that was read, which is still the input's, and its checksum."""
    url = attempt.shard.file.url
    try:
        # The version that is there now, since the listing may be days old.
        with attempt.timed("storage"):
            stream, source = storage.open_current(url)
        with stream:
            attempt.read_from(stream)
            try:
                worker.process(attempt)
            except ShardError:
                # A file that is rewritten in place looks damaged.
                with suppress(RefusedError):
                    _check_unchanged(source, storage)
                raise
            checksum = attempt.input_sha256()
        with attempt.timed("storage"):
            _check_unchanged(source, storage)
    except NotFoundError:
        detail = f"{redact(url)} does not exist; restore it, or pass --exclude"
        raise ShardError("missing_shard", detail) from None
    except SpoolError:
        raise
    except RefusedError as error:
        raise ShardError("access_denied", str(error)) from None
    return source, checksum


def _check_unchanged(source: Entry, storage: Storage) -> None:
    now = storage.stat(source.url)
    if now is None or now.version != source.version:
        raise ReplacedError(f"{redact(source.url)} was replaced while it was being read.")
