"""A shard's name is its path below the input root, ending in `.tar`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pipeline.errors import UsageError
from pipeline.shards.formats import without_suffix
from pipeline.storage import Entry, below, is_local, redact


@dataclass(frozen=True, slots=True)
class Shard:
    name: str
    source: str
    """The input's path below the input root."""
    file: Entry
    replaces: str | None = None
    """The key of the receipt of its old output, which stays readable until the commit."""


def source_of(url: str, root: str) -> str | None:
    """The path of `url` below `root`, also where a link gives a folder two names."""
    path = below(root, redact(url))
    if path is None and is_local(url) and is_local(root):
        real_root, folder = os.path.realpath(root), url
        while folder != (folder := os.path.dirname(folder)):
            if os.path.realpath(folder) == real_root:
                return below(folder, url)
        return below(real_root, os.path.realpath(url))
    return path


def name_of(source: str) -> str:
    return without_suffix(source) + ".tar"


def is_excluded(source: str, patterns: Sequence[str]) -> bool:
    return any(
        name == pattern or fnmatchcase(name, pattern)
        for pattern in patterns
        for name in (source, name_of(source))
    )


def name_shards(files: Iterable[Entry], root: str, exclude: Sequence[str] = ()) -> list[Shard]:
    shards: dict[str, Shard] = {}
    for file in files:
        source = source_of(file.url, root)
        if source is None:
            raise UsageError(
                f"{redact(file.url)} lies outside the input root {root}, from which this output "
                "names its shards. Choose another --output, or pass --input-moved if the same "
                "corpus now lies elsewhere."
            )
        if is_excluded(source, exclude):
            continue
        name = name_of(source)
        if {"", ".", ".."} & set(name.split("/")) or name.startswith("_meta/"):
            raise UsageError(
                f"{redact(file.url)} would be named {name}, which is no safe place in the output. "
                "Rename it, or leave it out with --exclude."
            )
        other = shards.setdefault(name, Shard(name, source, file))
        if other.source != source:
            raise name_clash(other.source, source)
    for shard in shards.values():
        for end in re.finditer(r"\.tar(?=/)", shard.name):
            if folder := shards.get(shard.name[: end.end()]):
                raise UsageError(
                    f"the input {folder.source} would be written as {folder.name}, which is the "
                    f"folder of {shard.source}. Rename one, or leave one out with --exclude."
                )
    return list(shards.values())


def name_clash(first: str, second: str) -> UsageError:
    return UsageError(
        f"the inputs {first} and {second} would both be written as {name_of(first)}. "
        "Rename one, or leave one out with --exclude."
    )
