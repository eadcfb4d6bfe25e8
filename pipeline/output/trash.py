"""`_meta/trash`: sound shards that have left the output, until their input returns or they expire.

A trashed shard is `STEM.receipt`, and `STEM.shard` and `STEM.table` where it had a tar and a table.
The stem says what planning needs, so an idle run reads none of them.
"""

from __future__ import annotations

import calendar
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from pipeline.errors import NotFoundError
from pipeline.output.layout import META, Output
from pipeline.output.receipt import Receipt
from pipeline.output.records import digest, to_json
from pipeline.output.spool import Spool
from pipeline.storage import Entry

TRASH = META + "trash/"
_TIME = "%Y%m%dT%H%M%SZ"
_NAME = re.compile(
    r"(\d{8}T\d{6}Z)_(-?\d+)_(\d+)_([0-9a-f]{16})(_moving)?\.(?:receipt|shard|table)"
)


@dataclass(frozen=True)
class TrashedShard:
    trashed_at: float
    input_size: int
    output_size: int
    id: str
    moving: bool = False
    """On its way to another name, under a wider input root. Its receipt's `source` is a URL."""
    has_receipt: bool = True
    tar: Entry | None = None
    table: Entry | None = None

    @property
    def is_whole(self) -> bool:
        """False if a kill came while it was put here or taken out. It is then in the output."""
        return self.has_receipt and self.output_size == (self.tar.size if self.tar else 0)

    def path(self, part: str) -> str:
        when = time.strftime(_TIME, time.gmtime(self.trashed_at))
        stem = f"{when}_{self.input_size}_{self.output_size}_{self.id}"
        return f"{TRASH}{stem}{'_moving' if self.moving else ''}.{part}"


def trash_id(shard: str, key: str) -> str:
    """Of the shard that had the receipt with this key."""
    return digest([shard, key])


def trash_in(listing: Mapping[str, Entry]) -> list[TrashedShard]:
    """The oldest first. `listing` is by the names below the trash's folder."""
    parts: defaultdict[tuple[str, ...], dict[str, Entry]] = defaultdict(dict)
    for name, entry in listing.items():
        if match := _NAME.fullmatch(name):
            parts[match.groups("")][name.rpartition(".")[2]] = entry
    return [
        TrashedShard(
            calendar.timegm(time.strptime(when, _TIME)),
            int(input_size),
            int(output_size),
            identity,
            bool(moving),
            "receipt" in files,
            files.get("shard"),
            files.get("table"),
        )
        for (when, input_size, output_size, identity, moving), files in sorted(parts.items())
    ]


def trashed_receipt(output: Output, trashed: TrashedShard) -> Receipt | None:
    """None if it is lost or damaged. Its `shard` is the name that the shard had."""
    try:
        return Receipt.parse(output.read(trashed.path("receipt")))
    except NotFoundError:
        return None


def trashed_table(output: Output, trashed: TrashedShard) -> bytes | None:
    return output.storage.read(trashed.table.url) if trashed.table else None


@dataclass(frozen=True)
class Trash:
    """The changes to the trash. `OutputWriter.trash` gives one."""

    output: Output
    guard: Callable[[], None]

    def add(
        self,
        receipt: Receipt,
        key: str,
        tar: Entry | None,
        table: bytes | None,
        *,
        copy: bool = False,
        moving: bool = False,
    ) -> TrashedShard:
        """The tar goes last, so it is never here without its receipt."""
        identity = trash_id(receipt.shard, key)
        new = TrashedShard(time.time(), receipt.input_size, receipt.output_size, identity, moving)
        new, storage = self._put_records(new, receipt, table), self.output.storage
        if tar is None:
            return new
        url = self.output.path(new.path("shard"))
        if not copy:
            return replace(new, tar=storage.move(tar, url, self.guard))
        with storage.open(tar) as file:
            return replace(new, tar=storage.put(url, file, self.guard))

    def replace(self, old: TrashedShard, spool: Spool, receipt: Receipt) -> TrashedShard:
        """Gives a trashed shard the spool's tar and table. It expires when the old one would."""
        receipt = receipt.of_spool(spool)
        new = replace(old, output_size=spool.size, id=digest([old.id]), tar=None, table=None)
        new = self._put_records(new, receipt, spool.table)
        for path in spool.paths:
            url = self.output.path(new.path("shard"))
            new = replace(new, tar=self.output.storage.put(url, spool.open(path), self.guard))
        self.delete(old)
        return new

    def delete(self, trashed: TrashedShard) -> None:
        for part in ("shard", "table", "receipt"):
            self.guard()
            self.output.storage.remove(self.output.path(trashed.path(part)))

    def _put_records(
        self, new: TrashedShard, receipt: Receipt, table: bytes | None
    ) -> TrashedShard:
        put, path = self.output.storage.put, self.output.path
        if table is not None:
            new = replace(new, table=put(path(new.path("table")), table, self.guard))
        put(path(new.path("receipt")), to_json(receipt), self.guard)
        return new
