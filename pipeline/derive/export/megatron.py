"""Megatron's indexed dataset: the ids in a `.bin`, and where each sequence lies in an `.idx`."""

from __future__ import annotations

import logging
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.derive.export.source import open_source
from pipeline.execution.attempt import Attempt
from pipeline.execution.task import Task
from pipeline.job.derive import ExportOptions
from pipeline.output.codec import PackedSequence
from pipeline.output.layout import Output
from pipeline.output.manifest import read_manifest
from pipeline.output.packed import codebook_size_of
from pipeline.output.spool import Spool
from pipeline.shards.sample import Sample

MAGIC = b"MMIDIDX\x00\x00"
VERSION = 1
INT32 = 4  # the format's code for the type; it has no uint32
ID_TYPE = np.dtype("<i4")

log = logging.getLogger(__name__)


def megatron_task(output: Output, options: ExportOptions) -> Task:
    codebook_size_of(read_manifest(output), output, "--format megatron")
    source, _ = open_source(output, options, "packed")
    if "chat" in source.manifest.recipe:
        log.warning(
            "--format megatron has no place for the loss mask of %s, so Megatron would learn the "
            "user's turns too. --format energon and --format parquet keep the mask.",
            output,
        )
    return source.task("megatron", {}, MegatronExporter)


class MegatronExporter:
    def convert(self, samples: Iterator[Sample], attempt: Attempt, spool: Spool) -> None:
        prefix, lengths = attempt.shard.name.removesuffix(".tar"), []
        with spool.create(f"{prefix}.bin") as file:
            for sample in samples:
                sequence = PackedSequence.decode(sample.fields)
                file.write(sequence.input_ids.astype(ID_TYPE).tobytes())
                lengths.append(len(sequence.input_ids))
                attempt.stats.counts.update(sequence.counts)
        with spool.create(f"{prefix}.idx") as file:
            file.write(index_bytes(lengths))


def index_bytes(lengths: Sequence[int]) -> bytes:
    """Each sequence is a document of its own, so Megatron's shuffle keeps its images whole."""
    sizes = np.array(lengths, "<i8") * ID_TYPE.itemsize
    documents = np.arange(len(lengths) + 1, dtype="<i8")
    return b"".join(
        [
            struct.pack("<9sQBQQ", MAGIC, VERSION, INT32, len(lengths), len(documents)),
            np.array(lengths, "<i4").tobytes(),
            (sizes.cumsum() - sizes).tobytes(),
            documents.tobytes(),
        ]
    )
