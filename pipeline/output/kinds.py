"""The kinds of output: what writes each one, and which files it has for a shard."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.output import codec
from pipeline.output.export_indexes import energon_indexes, parquet_indexes
from pipeline.output.layout import META
from pipeline.shards.sample import Sample

if TYPE_CHECKING:
    from pipeline.output.manifest import Manifest


@dataclass(frozen=True)
class Kind:
    command: str
    title: str
    pattern: str
    """Matches the path of a shard's file. Its group is the shard's name without `.tar`."""
    count: Callable[[Sample, Manifest], Counter[str]] | None = None
    """For a kind that is stored as tars: checks a sample, and gives its part of the counts."""
    indexes: Callable[[Mapping[str, Any], Mapping[str, int]], dict[str, bytes]] | None = None
    """For an export: the files that list its shards, from the recipe and each shard's samples."""
    has_tables: bool = False

    @property
    def is_tar(self) -> bool:
        return self.count is not None

    def shard_of(self, path: str) -> str | None:
        match = None if path.startswith(META) else re.fullmatch(self.pattern, path, re.DOTALL)
        return match[1] + ".tar" if match else None

    def is_table(self, path: str) -> bool:
        return self.has_tables and path.endswith(".parquet") and not path.startswith(META)


KINDS = {
    "tokens": Kind("run", "Image tokens", r"(.*)\.tar", codec.count_grids, has_tables=True),
    "packed": Kind("pack", "Packed token sequences", r"(.*)\.tar", codec.count_sequence),
    "llada-pt": Kind("export", "Image tokens for LLaDA2.0-Uni", r"(.*)/[^/]*\.pt"),
    "megatron": Kind("export", "Sequences for Megatron", r"(.*)\.(?:bin|idx)"),
    "energon": Kind("export", "Shards for Energon", r"(.*)\.tar(?:\.idx)?", None, energon_indexes),
    "parquet": Kind("export", "Parquet files", r"(.*)\.parquet", None, parquet_indexes),
}
