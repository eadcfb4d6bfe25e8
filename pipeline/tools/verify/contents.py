"""Reads a finished shard once, and compares it with its receipt."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, cast

from pipeline.errors import NotFoundError, ReplacedError, ShardError
from pipeline.images.views import parse_views
from pipeline.output.layout import Dataset
from pipeline.output.receipt import Receipt
from pipeline.output.survey import Survey
from pipeline.shards.read import Sample, read_samples
from pipeline.storage.hashing import HashingReader
from pipeline.tools.grids import own_grids
from pipeline.training.fields import read_npy


@dataclass(frozen=True)
class Fault:
    name: str
    """A shard, or an index."""
    reason: str
    detail: str


def check_shard(survey: Survey, shard: str) -> Fault | None:
    """Storage that does not answer raises: that is no damage, and must not be repaired."""
    receipt = survey.receipt(shard)
    if receipt is None:
        return Fault(shard, "bad_receipt", "its receipt cannot be read")
    try:
        _check_files(survey, receipt)
    except (NotFoundError, ReplacedError):
        return Fault(shard, "missing", "it was removed or replaced while it was being read")
    except ShardError as error:
        return Fault(shard, error.reason, error.detail)
    return None


def _check_files(survey: Survey, receipt: Receipt) -> None:
    storage = survey.output.storage
    files = [entry for _, entry in sorted(survey.files.get(receipt.shard, {}).items())]
    count = _COUNTERS.get(survey.dataset.kind)
    if count is None or not files:
        _check_sum(storage.sha256(*files), receipt)
        return
    with storage.open(files[0]) as file:
        stream = HashingReader(file)
        samples = read_samples(cast(BinaryIO, stream), max_member_bytes=files[0].size)
        try:
            found = count(_sound(samples), survey.dataset)
        except ShardError:
            # A wrong checksum is the cause of whatever else is wrong.
            _check_sum(stream.finish(), receipt)
            raise
        _check_sum(stream.finish(), receipt)
    for name, number in found.items():
        if number != (stated := receipt.counts.get(name, 0)):
            what = "samples" if name == "written" else name
            raise ShardError("counts", f"it has {number:,} {what}, and its receipt {stated:,}")


def _check_sum(sha256: str, receipt: Receipt) -> None:
    if sha256 != receipt.output_sha256:
        raise ShardError("checksum", "its bytes are not those that were written")


def _sound(samples: Iterator[Sample]) -> Iterator[Sample]:
    for sample in samples:
        if sample.problem:
            raise ShardError("bad_sample", f"sample {sample.key}: {sample.problem.detail}")
        yield sample


def _count_tokens(samples: Iterator[Sample], dataset: Dataset) -> Counter[str]:
    views, codes = parse_views(dataset.recipe["views"]), dataset.codebook_size
    counts = Counter(written=0, tokens=0)
    for sample in samples:
        try:
            grids = own_grids(sample.fields, views)
        except ValueError as error:
            raise ShardError("bad_sample", f"sample {sample.key}: {error}") from None
        for grid in grids:
            if codes and (largest := int(grid.ids.max())) >= codes:
                raise ShardError(
                    "id_range",
                    f"{sample.key}.{grid.name}.npy has the id {largest:,}, "
                    f"and the codebook has {codes:,} rows",
                )
            counts["tokens"] += grid.ids.size
        counts["written"] += 1
    return counts


def _count_sequences(samples: Iterator[Sample], dataset: Dataset) -> Counter[str]:
    counts = Counter(sequences=0, written=0, tokens=0)
    for sample in samples:
        try:
            length = len(read_npy(sample.fields["input_ids.npy"]))
            lengths = [source["length"] for source in json.loads(sample.fields["sources.json"])]
        except Exception:  # NumPy's parser raises many types on a damaged header
            raise ShardError("bad_sample", f"sequence {sample.key} cannot be read") from None
        if length != dataset.recipe["length"]:
            raise ShardError("bad_sample", f"sequence {sample.key} has {length:,} ids")
        counts.update(sequences=1, written=len(lengths), tokens=sum(lengths))
    return counts


_COUNTERS: dict[str, Callable[[Iterator[Sample], Dataset], Counter[str]]] = {
    "tokens": _count_tokens,
    "packed": _count_sequences,
}
