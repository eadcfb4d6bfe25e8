"""Ingests a source: plans every shard, then writes those that are not there yet."""

from __future__ import annotations

import hashlib
import json
import logging
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from pipeline.errors import RefusedError, SampleError, StorageError, UsageError
from pipeline.images.containers import find_format
from pipeline.images.decode import CODEC_EXTENSIONS, IMAGE_EXTENSIONS
from pipeline.shards.webdataset import SHARD_SUFFIX
from pipeline.shards.write import ShardWriter, shard_bytes
from pipeline.storage import Storage, below, is_leftover, join, normalize, redact
from pipeline.tools.ingest.inventory import PlannedSample, ShowProgress, take_inventory
from pipeline.tools.ingest.options import IngestOptions
from pipeline.tools.ingest.source import ImageSource, open_source

log = logging.getLogger(__name__)

RECORD = "_meta/ingest.json"
"""By this, a later run knows the tars in the output as its own."""
FORMAT = 1
USUAL_EXTENSIONS = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg"}

Shards = dict[str, range]
"""The numbers of each shard's samples."""


@dataclass(frozen=True)
class Ingested:
    output: str
    shards: int
    shards_written: int  # by this run
    samples: int
    text_only: int
    lists: dict[str, list[str]]  # as in `Inventory`


def ingest_images(
    images: str,
    output: str,
    *,
    progress: ShowProgress = lambda done, total, note: None,
    **flags: Any,
) -> Ingested:
    """`flags` are those of `IngestOptions`."""
    storage, output, options = Storage(), normalize(output), IngestOptions(**flags)
    with ExitStack() as opened:
        try:
            source = opened.enter_context(open_source(storage, normalize(images)))
            earlier = _read_record(storage, output)
            extensions = _image_extensions({} if options.overwrite else earlier)
            inventory = take_inventory(storage, source, options, progress, extensions)
            samples, lists = inventory.samples, inventory.lists
            lists["ignored"] = [
                name for name in lists["ignored"] if not _is_ours(source.files[name].url, output)
            ]
            shards = _plan_shards(len(samples), options.shard_size)
            record = _describe_plan(source, samples, shards) | lists
            finished = _claim_output(storage, output, earlier, record, overwrite=options.overwrite)
        except StorageError as error:
            raise UsageError(str(error)) from None
        to_do = {name: shard for name, shard in shards.items() if name not in finished}
        noun = "conversations" if "incomplete" in lists else "images"
        for number in _write_shards(storage, source, samples, to_do, output):
            progress(number + 1, len(samples), f"{number + 1:,} of {len(samples):,} {noun}")
    text_only = sum(not sample.images for sample in samples)
    return Ingested(redact(output), len(shards), len(to_do), len(samples), text_only, lists)


def _image_extensions(earlier: dict[str, Any]) -> frozenset[str]:
    """An output that began without HEIC and JPEG XL stays so: they would renumber its samples."""
    endings = tuple(f".{extension}" for extension in CODEC_EXTENSIONS)
    if not any(str(name).lower().endswith(endings) for name in earlier.get("ignored", ())):
        return IMAGE_EXTENSIONS | CODEC_EXTENSIONS
    log.warning("This output began without HEIC and JPEG XL images. --overwrite takes them too.")
    return IMAGE_EXTENSIONS


def _is_ours(url: str, output: str) -> bool:
    """The output may lie among the images."""
    path = below(output, url)
    return path is not None and (path == RECORD or path.endswith(".tar"))


def _plan_shards(samples: int, shard_size: int) -> Shards:
    starts = range(0, samples, shard_size)
    digits = max(5, len(str(len(starts) - 1)))
    return {
        f"{number:0{digits}d}.tar": range(start, min(samples, start + shard_size))
        for number, start in enumerate(starts)
    }


def _describe_plan(
    source: ImageSource, samples: list[PlannedSample], shards: Shards
) -> dict[str, object]:
    """Each shard's size, and a digest of all that decides their bytes. No image is read."""
    digest = hashlib.sha256()
    sizes = {}
    for name, numbers in shards.items():
        members = []
        for sample in samples[numbers.start : numbers.stop]:
            entries = [source.files[image] for image in sample.images.values()]
            versions = "".join(f" {entry.size} {entry.version}" for entry in entries)
            digest.update(f"{name}{versions}".encode() + sample.json)
            members += [
                *(entry.size for entry in entries),
                *map(len, sample.text_fields().values()),
            ]
        sizes[name] = shard_bytes(members)
    return {"fingerprint": digest.hexdigest(), "shards": sizes}


def _claim_output(
    storage: Storage,
    output: str,
    earlier: dict[str, Any],
    record: dict[str, Any],
    *,
    overwrite: bool,
) -> set[str]:
    """Readies the folder for the record's shards, and returns those that are there already.

    Old tars go before the new record comes, and that comes before new tars. So wherever a run
    stops, the tars are those of one record and no sample is there twice.
    """
    if storage.stat(output):
        raise UsageError(f"{redact(output)} is a file. Give --output a folder.")
    listed = storage.list(output)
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
    if not storage.stat(url):
        return {}
    try:
        record = json.loads(storage.read(url))
    except (RecursionError, ValueError):
        record = None
    match record:
        case {"format": 1, "shards": dict(), "ignored": list()}:
            return record
    raise UsageError(
        f"{redact(url)} is damaged, or from a newer shardtok. Choose another --output."
    )


def _write_shards(
    storage: Storage, source: ImageSource, samples: list[PlannedSample], shards: Shards, output: str
) -> Iterator[int]:
    """Yields each sample's number as it is written. A shard appears whole or not at all."""
    to_write = (samples[number] for numbers in shards.values() for number in numbers)
    images = source.read_ahead(image for sample in to_write for image in sample.images.values())
    for name, numbers in shards.items():
        with _spool() as spool:
            with ShardWriter(spool) as writer:
                for number in numbers:
                    key, sample = f"{number:09d}", samples[number]
                    for (prefix, image), data in zip(sample.images.items(), images, strict=False):
                        writer.add(key, {prefix + _image_field(image, data): data})
                    writer.add(key, sample.text_fields())
                    yield number
            storage.put(join(output, name), spool)


@contextmanager
def _spool() -> Iterator[BinaryIO]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise RefusedError(
            f"Cannot hold a shard in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a disk with more room, and run again."
        ) from None


def _image_field(name: str, data: bytes) -> str:
    extension = posixpath.splitext(name)[1][1:].lower()
    if not extension:
        with suppress(SampleError):
            extension = find_format(data).lower()
    # What is no image at all is still copied, so that the job skips it with a record.
    return USUAL_EXTENSIONS.get(extension, extension or "jpg")
