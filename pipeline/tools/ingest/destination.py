"""The output folder, and the record by which a later run knows the tars in it as its own."""

from __future__ import annotations

import json
from typing import Any

from pipeline.errors import UsageError
from pipeline.shards.webdataset import SHARD_SUFFIX
from pipeline.storage import Storage, is_leftover, join, redact

RECORD = "_meta/ingest.json"
FORMAT = 1


def claim_output(
    storage: Storage, output: str, record: dict[str, Any], *, overwrite: bool
) -> set[str]:
    """Readies the folder for the record's shards, and returns those that are there already.

    Old tars go before the new record comes, and that comes before new tars. So wherever a run
    stops, the tars are those of one record and no sample is there twice.
    """
    if storage.stat(output):
        raise UsageError(f"{redact(output)} is a file. Give --output a folder.")
    listed = storage.list(output)
    earlier = _read_record(storage, output) if RECORD in listed else {}
    tars = {name for name in listed if SHARD_SUFFIX.search(name)}
    sizes = earlier.get("shards", {})
    if foreign := sorted(name for name in tars if sizes.get(name) != listed[name].size):
        raise UsageError(
            f"{redact(output)} holds {foreign[0]}, which is not as ingest wrote it. "
            "Choose another --output, or move that file away."
        )
    if tars and earlier.get("fingerprint") != record["fingerprint"]:
        if not overwrite:
            raise UsageError(
                f"{redact(output)} holds shards of other images, captions or options. "
                "Choose another --output, or replace them with --overwrite."
            )
        while tars:
            storage.remove(join(output, tars.pop()))
    for name in filter(is_leftover, listed):
        storage.remove(join(output, name))
    storage.put(join(output, RECORD), json.dumps({"format": FORMAT, **record}, indent=1).encode())
    return tars


def _read_record(storage: Storage, output: str) -> dict[str, Any]:
    url = join(output, RECORD)
    try:
        record = json.loads(storage.read(url))
    except ValueError:
        record = None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise UsageError(
            f"{redact(url)} is damaged, or from a newer shardtok. Choose another --output."
        )
    return record
