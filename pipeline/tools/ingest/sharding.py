"""Ingests a source: plans every shard, then writes those that are not there yet."""

from __future__ import annotations

import hashlib
import json
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from pipeline.errors import RefusedError, SampleError, StorageError, UsageError
from pipeline.images.containers import find_format
from pipeline.shards.write import ShardWriter, shard_bytes
from pipeline.storage import Storage, below, join, normalize, redact
from pipeline.tools.ingest.columns import CaptionOptions
from pipeline.tools.ingest.destination import RECORD, claim_output
from pipeline.tools.ingest.inventory import Inventory, Progress, take_inventory
from pipeline.tools.ingest.sources import Source, open_source

USUAL_EXTENSIONS = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg"}


@dataclass(frozen=True)
class Ingested:
    output: str
    shards: int
    shards_written: int  # by this run
    samples: int
    lists: dict[str, list[str]]  # missing, uncaptioned, too_large and ignored names


@dataclass(frozen=True, slots=True)
class _Sample:
    number: int
    image: str
    captions: list[str]

    @property
    def key(self) -> str:
        return f"{self.number:09d}"

    def text_fields(self) -> dict[str, bytes]:
        # A name that is not UTF-8 holds lone surrogates, which become JSON escapes here.
        details = {"original_name": self.image, "captions": self.captions}
        encoded = json.dumps(details, ensure_ascii=False).encode(errors="backslashreplace")
        caption = {"txt": self.captions[0].encode()} if self.captions else {}
        return {**caption, "json": encoded}


def ingest_images(
    images: str,
    output: str,
    *,
    caption_files: Sequence[str] = (),
    options: CaptionOptions | None = None,
    shard_size: int = 1000,
    max_member_bytes: int = 256_000_000,
    skip_uncaptioned: bool = False,
    overwrite: bool = False,
    progress: Progress = lambda done, total, note: None,
) -> Ingested:
    storage, output, options = Storage(), normalize(output), options or CaptionOptions()
    _check_encoding(options.encoding)
    with ExitStack() as opened:
        try:
            source = opened.enter_context(open_source(storage, normalize(images)))
            inventory = take_inventory(storage, source, caption_files, options, progress)
            lists = _list_oddities(source, inventory, output, max_member_bytes)
            samples = _choose_samples(inventory, lists, skip_uncaptioned)
            shards = _plan_shards(samples, shard_size)
            record = _describe_plan(source, shards) | lists
            finished = claim_output(storage, output, record, overwrite=overwrite)
        except StorageError as error:
            raise UsageError(str(error)) from None
        to_do = {name: shard for name, shard in shards.items() if name not in finished}
        for sample in _write_shards(storage, source, to_do, output):
            done = sample.number + 1
            progress(done, len(samples), f"{done:,} of {len(samples):,} images")
    return Ingested(redact(output), len(shards), len(to_do), len(samples), lists)


def _check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise UsageError(f"--encoding {encoding} is unknown. Try cp1252 or shift_jis.") from None


def _list_oddities(
    source: Source, inventory: Inventory, output: str, max_member_bytes: int
) -> dict[str, list[str]]:
    files = source.files
    return {
        "missing": inventory.missing,
        "uncaptioned": [name for name, texts in inventory.captions.items() if not texts],
        "too_large": [name for name in inventory.captions if files[name].size > max_member_bytes],
        "ignored": [name for name in inventory.ignored if not _is_ours(files[name].url, output)],
    }


def _is_ours(url: str, output: str) -> bool:
    """The output may lie among the images."""
    path = below(output, url)
    return path is not None and (path == RECORD or path.endswith(".tar"))


def _choose_samples(
    inventory: Inventory, lists: dict[str, list[str]], skip_uncaptioned: bool
) -> list[_Sample]:
    left_out = {*lists["too_large"], *(lists["uncaptioned"] if skip_uncaptioned else ())}
    kept = [name for name in inventory.captions if name not in left_out]
    if not kept:
        raise UsageError(
            f"No image is left: {len(lists['uncaptioned']):,} have no caption, and "
            f"{len(lists['too_large']):,} are too large. Drop --skip-uncaptioned, or raise "
            "--max-member-mb."
        )
    return [_Sample(number, name, inventory.captions[name]) for number, name in enumerate(kept)]


def _plan_shards(samples: list[_Sample], shard_size: int) -> dict[str, list[_Sample]]:
    starts = range(0, len(samples), shard_size)
    digits = max(5, len(str(len(starts) - 1)))
    return {
        f"{number:0{digits}d}.tar": samples[start : start + shard_size]
        for number, start in enumerate(starts)
    }


def _describe_plan(source: Source, shards: dict[str, list[_Sample]]) -> dict[str, object]:
    """Each shard's size, and a digest of all that decides their bytes. No image is read."""
    digest = hashlib.sha256()
    sizes = {}
    for name, samples in shards.items():
        members = []
        for sample in samples:
            entry, fields = source.files[sample.image], sample.text_fields()
            digest.update(f"{name} {entry.size} {entry.version}".encode() + fields["json"])
            members += [entry.size, *map(len, fields.values())]
        sizes[name] = shard_bytes(members)
    return {"fingerprint": digest.hexdigest(), "shards": sizes}


def _write_shards(
    storage: Storage, source: Source, shards: dict[str, list[_Sample]], output: str
) -> Iterator[_Sample]:
    """Yields each sample as it is written. A shard appears whole or not at all."""
    images = source.read_ahead(sample.image for samples in shards.values() for sample in samples)
    for name, samples in shards.items():
        with _spool() as spool:
            with ShardWriter(spool) as writer:
                for sample, data in zip(samples, images, strict=False):
                    field = _image_field(sample.image, data)
                    writer.add(sample.key, {field: data, **sample.text_fields()})
                    yield sample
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
