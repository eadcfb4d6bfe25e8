"""Turns one shard into the files of another program."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Self

from pipeline.execution.attempt import Attempt
from pipeline.execution.task import Seat
from pipeline.training.exporting.llada import file_name, pt_files
from pipeline.training.exporting.megatron import index_bytes, sequence_bytes
from pipeline.training.fields import pick_view, read_npy
from pipeline.training.source import Checksums


@dataclass(frozen=True)
class LladaWorker:
    checksums: Checksums
    view: str | None

    def make_worker(self, seat: Seat) -> Self:
        return self

    def process(self, attempt: Attempt) -> None:
        shard, taken = attempt.shard.name, set[str]()
        with self.checksums.read(attempt) as samples:
            for sample in samples:
                for image in pt_files(shard, sample.key, pick_view(sample.fields, self.view)):
                    path = f"{shard.removesuffix('.tar')}/{file_name(image.stem, taken)}"
                    with attempt.spool.create(path) as file:
                        file.write(image.data)
                    attempt.counts.update(images=1, tokens=image.tokens)
                attempt.counts["written"] += 1
                attempt.beat()


@dataclass(frozen=True)
class MegatronWorker:
    checksums: Checksums

    def make_worker(self, seat: Seat) -> Self:
        return self

    def process(self, attempt: Attempt) -> None:
        prefix, lengths = attempt.shard.name.removesuffix(".tar"), []
        with self.checksums.read(attempt) as samples, attempt.spool.create(f"{prefix}.bin") as file:
            for sample in samples:
                ids = read_npy(sample.fields["input_ids.npy"])
                sources = json.loads(sample.fields["sources.json"])
                file.write(sequence_bytes(ids))
                lengths.append(len(ids))
                tokens = sum(source["length"] for source in sources)
                attempt.counts.update(
                    written=len(sources), tokens=tokens, sequences=1, padding=len(ids) - tokens
                )
        with attempt.spool.create(f"{prefix}.idx") as file:
            file.write(index_bytes(lengths))
