"""One try at one shard, from opening the input to storing the receipt."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import BinaryIO, cast

from pipeline.errors import NotFoundError, RefusedError, ReplacedError, ShardError
from pipeline.execution.stats import ShardStats
from pipeline.execution.task import RunContext, Worker
from pipeline.execution.watchdog import Liveness
from pipeline.output.kinds import KINDS
from pipeline.output.lease import Claim
from pipeline.output.ledger import LedgerEntry
from pipeline.output.receipt import Receipt
from pipeline.output.spool import Spool, SpoolError
from pipeline.output.writer import OutputWriter
from pipeline.shards.checksum import ChecksumStream
from pipeline.shards.naming import Shard
from pipeline.shards.sample import InputFile
from pipeline.storage import OUTAGE_SECONDS, Entry, Storage, redact


@dataclass(frozen=True)
class Attempt:
    shard: Shard
    isolated: bool = False
    """An earlier attempt crashed its worker, so code that may crash should run in a child."""
    stats: ShardStats = field(default_factory=ShardStats)
    liveness: Liveness = field(default_factory=Liveness)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Adds the block's time to a stage, and counts its end as progress."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.stats.add_seconds(stage, time.perf_counter() - start)
        self.liveness.beat()


def run_attempt(
    attempt: Attempt, worker: Worker, context: RunContext, node: str, confirm: Callable[[], None]
) -> LedgerEntry:
    """`confirm` raises if the shard has gone to another worker. It is called before each upload."""
    shard, stats = attempt.shard, attempt.stats
    writer = _guarded_writer(attempt, context, confirm)

    def timed(receipt: Receipt) -> Receipt:
        seconds = {**stats.seconds, "wall": time.monotonic() - attempt.liveness.began_at}
        seconds["write"] = seconds.get("write", 0) + time.perf_counter() - writing_since
        rounded = {stage: round(amount, 4) for stage, amount in seconds.items()}
        return replace(receipt, seconds=rounded)

    with closing(Spool(KINDS[context.task.manifest.kind], shard.name)) as spool:
        source, input_sha256 = _process(attempt, worker, context.task.input_storage, spool)
        receipt = Receipt(
            shard=shard.name,
            source=shard.source,
            input_size=source.size,
            input_version=source.version,
            input_sha256=input_sha256,
            output_size=0,
            output_version="",
            output_sha256="",
            counts=stats.counts,
            skipped=stats.skipped,
            filtered=stats.filtered,
            settings=stats.settings,
            histograms=stats.histograms,
            finished_at=time.time(),
            run=context.run,
            node=node,
            revision=stats.revision,
        )
        writing_since, keep_old = time.perf_counter(), context.task.trash_days > 0
        with attempt.timed("write"):
            return writer.commit(
                spool, timed(receipt), context.fingerprint, shard.replaces, keep_old, timed
            )


def _process(attempt: Attempt, worker: Worker, storage: Storage, spool: Spool) -> tuple[Entry, str]:
    """Returns the version that was read, which is still the input's, and its checksum."""
    url, storage = attempt.shard.file.url, _patient(storage, attempt)

    def on_read(size: int, seconds: float) -> None:
        attempt.stats.bytes_read += size
        attempt.stats.add_seconds("storage", seconds)
        attempt.liveness.beat()

    try:
        # The version that is there now, since the listing may be days old.
        with attempt.timed("storage"):
            raw, source = storage.open_current(url)
        with raw:
            stream = ChecksumStream(raw, on_read)
            file = InputFile(redact(url), source.size, cast(BinaryIO, stream))
            try:
                worker.process(attempt, file, spool)
            except ShardError:
                # A file that is rewritten in place looks damaged.
                with suppress(RefusedError):
                    _check_unchanged(source, storage)
                raise
            checksum = stream.sha256()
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


def _guarded_writer(
    attempt: Attempt, context: RunContext, confirm: Callable[[], None]
) -> OutputWriter:
    output = replace(context.task.output, storage=_patient(context.task.output.storage, attempt))
    claim = Claim(output, context.lease)

    def guard() -> None:
        confirm()
        claim.check()

    return OutputWriter(output, guard)


def _patient(storage: Storage, attempt: Attempt) -> Storage:
    """It waits out an outage, and tells the watchdog that this is no stall."""
    return replace(storage, patience=OUTAGE_SECONDS, on_activity=attempt.liveness.beat)
