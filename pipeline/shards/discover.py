"""Finds the files that `--input` names. It lists folders, and makes no request for each file."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from braceexpand import braceexpand

from pipeline.errors import NotFoundError, RefusedError, StorageError, UsageError
from pipeline.shards.fields import read_json
from pipeline.shards.formats import FORMATS, format_of, without_suffix
from pipeline.storage import Entry, Storage, is_web, join, normalize, parent, redact
from pipeline.text import NotTextError, decode_text
from pipeline.threads import in_parallel

OUTPUT_MARK = "_meta/dataset.json"
_STATS = "_stats.json"
MAX_RANGE = 10_000_000
_RANGE = re.compile(r"\{(\d{1,99})\.\.(\d{1,99})\}")


@dataclass(frozen=True)
class Inputs:
    files: Sequence[Entry]
    root: str
    """The deepest folder that holds every input up to its first wildcard or brace."""
    missing: Sequence[str] = ()
    """Named by a range or a list, and not there."""
    unfinished: Sequence[str] = ()
    """Still being written by img2dataset."""


def find_inputs(specs: Sequence[str], storage: Storage, format: str | None = None) -> Inputs:
    """Each spec is a folder, a shard, a glob, a brace range or a `.txt` list of URLs.

    Without `format`, a folder or a glob gives the first of `FORMATS` that it has.
    """
    found = []
    for spec in specs:
        try:
            inputs = _find(normalize(spec), storage, format)
        except StorageError as error:
            raise UsageError(f"bad --input: {error}") from None
        if not inputs.files and not inputs.unfinished:
            raise UsageError(f"--input {redact(str(spec))} matches no shard. {_endings(format)}")
        found.append(inputs)
    return _merge(found)


def is_declared_empty(url: str, storage: Storage) -> bool:
    """Whether img2dataset's statistics beside this shard say that no download succeeded."""
    try:
        return bool(read_json(storage.read(without_suffix(url) + _STATS))["successes"] == 0)
    except (NotFoundError, RefusedError, ValueError, KeyError, TypeError):
        return False


def _endings(format: str | None) -> str:
    tars = ".tar, .tgz, .tar.gz, .tar.bz2, .tar.xz or .tar.zst"
    if format is None:
        return f"Shards end in .parquet, {tars}; `shardtok ingest` makes them from images."
    return (
        f"Only files that end in {tars if format == 'tar' else '.' + format} count, by "
        "--input-format or because the output was made from such files."
    )


def common_folder(folders: Iterable[str]) -> str:
    """Empty if the folders lie in different stores."""
    # By characters, because `commonpath` would spoil the slashes of a URL.
    shared = os.path.commonprefix([join(redact(each)) for each in set(folders)])  # noqa: RUF071
    shared = shared[: shared.rfind("/") + 1]
    return shared if shared == "/" or shared.endswith("://") else shared.rstrip("/")


def _merge(found: Sequence[Inputs]) -> Inputs:
    files = {file.url: file for inputs in found for file in inputs.files}
    return Inputs(
        files=[files[url] for url in _distinct(files)],
        root=common_folder(inputs.root for inputs in found),
        missing=sorted({url for inputs in found for url in inputs.missing}),
        unfinished=sorted({url for inputs in found for url in inputs.unfinished}),
    )


def _distinct(urls: Iterable[str]) -> list[str]:
    """In order. A shard is named without its URL's query, which may be a signature."""
    by_path: dict[str, str] = {}
    for url in urls:
        if by_path.setdefault(redact(url), url) != url:
            raise UsageError(
                f"two inputs are both {redact(url)} but for their query or password, so they would "
                "share a name in the output. Give each shard one URL, with a path of its own."
            )
    return [by_path[path] for path in sorted(by_path)]


def _first_wildcard(url: str, marks: str = "*?[") -> int | None:
    # On the web, `?` starts the query and `[` an address.
    searched, marks = (url.partition("?")[0], marks.strip("?[")) if is_web(url) else (url, marks)
    return min((at for mark in marks if (at := searched.find(mark)) >= 0), default=None)


def _fixed_folder(url: str) -> str:
    return parent(url[: _first_wildcard(url, "{*?[")] + "x")


def _find(url: str, storage: Storage, format: str | None) -> Inputs:
    """A real file or folder wins over a pattern, so that `photos [2024]` needs no escaping."""
    plain = redact(url)
    is_pattern = _first_wildcard(url, "{*?[") is not None
    if not (is_pattern and is_web(url)):
        file = storage.stat(url) if not is_web(url) or "." in plain.rpartition("/")[2] else None
        if file and plain.lower().endswith(".txt"):
            return _look_up(_read_list(url, storage), storage)
        if file:
            return _look_up([url], storage)
        if (listing := storage.list(url)) or not is_pattern:
            return _select(listing, _in_one_format(_shards_among(listing), format), plain)
    urls = [normalize(each) for each in _expand(url)]
    if urls == [url]:
        return _glob(url, storage, format)
    found = _find_each(urls, storage, format)
    return replace(found, root=common_folder([found.root, _fixed_folder(url)]))


def _find_each(urls: Sequence[str], storage: Storage, format: str | None) -> Inputs:
    """What a range names: mostly shards, which are looked up a folder at a time."""
    shards = {u for u in urls if _first_wildcard(u) is None and format_of(redact(u))}
    found = [_look_up(sorted(shards), storage)] if shards else []
    for url in sorted(set(urls) - shards):
        inputs = _find(url, storage, format)
        is_absent = not (inputs.files or inputs.unfinished or inputs.missing)
        found.append(replace(inputs, missing=[url]) if is_absent else inputs)
    return _merge(found)


def _expand(url: str) -> list[str]:
    if any(abs(int(last) - int(first)) >= MAX_RANGE for first, last in _RANGE.findall(url)):
        raise UsageError(
            f"--input {redact(url)} has a range of over {MAX_RANGE:,} names, which is the "
            "limit. Check its digits, or name the shards' folder."
        )
    try:
        return list(braceexpand(url, escape=False))
    except ValueError:
        raise UsageError(f"--input {redact(url)} has a brace without its partner.") from None


def _read_list(url: str, storage: Storage) -> list[str]:
    try:
        text = decode_text(storage.read(url))
    except NotTextError as error:
        raise UsageError(f"the list of URLs {redact(url)} {error}. Save it as UTF-8.") from None
    folder = parent(url.partition("?")[0] if is_web(url) else url)
    urls = []
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            relative = "://" not in line and not line.lower().startswith(("/", "~", "pipe:"))
            for each in _expand(line):
                urls.append(normalize(join(folder, each) if relative else each))
    return urls


def _glob(pattern: str, storage: Storage, format: str | None) -> Inputs:
    folder = _fixed_folder(pattern)
    parts = pattern[len(join(folder)) :].split("/")
    # `*.tar` needs only this folder, but `week*` may match folders.
    listing = storage.list(folder, deep=len(parts) > 1 or not format_of(pattern))
    chosen = [path for path in _shards_among(listing) if _matches(path.split("/"), parts)]
    return _select(listing, _in_one_format(chosen, format), redact(folder))


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """A pattern that matches a folder matches all that lies below it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(path[skip:], pattern[1:]) for skip in range(len(path)))
    return bool(path) and fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


def _shards_among(listing: Mapping[str, Entry]) -> list[str]:
    """Leaves out macOS's `._` twins, and our own outputs, which may lie inside a corpus."""
    outputs = tuple(p.removesuffix(OUTPUT_MARK) for p in listing if p.endswith("/" + OUTPUT_MARK))
    return [
        path
        for path in listing
        if format_of(path)
        and not path.rpartition("/")[2].startswith("._")
        and not path.startswith(outputs)
    ]


def _in_one_format(paths: Sequence[str], format: str | None) -> list[str]:
    """Files of another format beside the shards describe them, as img2dataset's tables do."""
    for each in [FORMATS[format]] if format else FORMATS.values():
        if found := [path for path in paths if each.suffix.search(path)]:
            return found
    return []


def _select(listing: Mapping[str, Entry], chosen: Sequence[str], root: str) -> Inputs:
    """img2dataset writes `N_stats.json` once `N.tar` is complete."""
    stems = {without_suffix(path) for path in listing if format_of(path)}
    complete = {path.removesuffix(_STATS) for path in listing if path.endswith(_STATS)}
    marked = {
        os.path.dirname(stem)
        for stem in complete
        if stem in stems or os.path.basename(stem).isdigit()
    }
    files, unfinished = [], []
    for path in chosen:
        if os.path.dirname(path) in marked and without_suffix(path) not in complete:
            unfinished.append(listing[path].url)
        else:
            files.append(listing[path])
    return Inputs(files, root, unfinished=unfinished)


def _look_up(urls: Sequence[str], storage: Storage) -> Inputs:
    folders = defaultdict(list)
    for url in _distinct(urls):
        folders[parent(redact(url) if is_web(url) else url)].append(url)
    return _merge([_look_in(folder, named, storage) for folder, named in folders.items()])


def _look_in(folder: str, urls: Sequence[str], storage: Storage) -> Inputs:
    paths = {redact(url).rpartition("/")[2]: url for url in urls}
    try:
        listing = None if is_web(folder) else storage.list(folder, deep=False)
    except RefusedError:
        # Public buckets often allow reading and not listing.
        listing = None
    if listing is None:
        entries = in_parallel(storage.stat, paths.values())
        listing = {path: entry for path, entry in zip(paths, entries, strict=True) if entry}
    found = _select(listing, [path for path in paths if path in listing], redact(folder))
    missing = [url for path, url in paths.items() if path not in listing]
    return Inputs(found.files, found.root, missing, found.unfinished)
