"""The WebDataset format: a tar whose members are grouped into samples by their keys."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator

from pipeline.errors import SampleError, ShardError
from pipeline.shards.sample import (
    MAX_FIELD_NAME_BYTES,
    MAX_FIELDS,
    MAX_KEY_BYTES,
    SAMPLE_LIMIT_IN_MEMBERS,
    InputFile,
    ReadOptions,
    Sample,
    name_bytes,
    shortened,
)
from pipeline.shards.tar import Member, TarReader, UnfilledError

log = logging.getLogger(__name__)

SHARD_SUFFIX = re.compile(r"\.(tgz|tar(\.(gz|bz2|xz|zst))?)$", re.IGNORECASE)
_METADATA = re.compile(r"__[^/]*__")
MOST_KEYS_ASIDE, MOST_BYTES_ASIDE = 16, 64 << 10
_REMEDIES = {
    "hard link": "with --hard-dereference",
    "symbolic link": "with --dereference",
    "sparse file": "without --sparse",
}


def split_name(name: str) -> tuple[str, str] | None:
    """A member's key and field, or None for a name that belongs to no sample."""
    stem, dot, field = name.rpartition("/")[2].partition(".")
    if not stem or not dot or _METADATA.fullmatch(name):
        return None
    return name[: -len(field) - 1], field


def is_in_metadata_folder(name: str) -> bool:
    """The webdataset library passes over all below a top folder such as `__meta__/`."""
    folder, slash, _ = name.partition("/")
    return bool(slash and _METADATA.fullmatch(folder))


def read_samples(file: InputFile, options: ReadOptions) -> Iterator[Sample]:
    tar = TarReader(file.stream)
    groups = _Groups(options)
    try:
        for member in tar:
            if member.kind != "other" and (parts := split_name(member.name)):
                yield from groups.add(*parts, member, tar)
    except EOFError as cut:
        if tar.saw_every_member or (tar.is_between_members and groups.last_looks_whole):
            yield from groups.finish()
        detail = _describe_cut(cut, tar.position, groups.samples)
        if not groups.samples:
            raise ShardError("truncated_shard", f"{detail}; copy the shard again") from None
        if not options.allow_truncated:
            advice = "copy the shard again, or keep those samples with --allow-truncated"
            raise ShardError("truncated_shard", f"{detail}; {advice}") from None
        options.on_cut(detail)
    else:
        yield from groups.finish()
    if not groups.samples:
        raise ShardError("empty_shard", "the tar holds no file named KEY.FIELD")
    if groups.ignored_links:
        log.warning(
            "%s: ignored %d link(s) among its samples. Make the tar with --dereference and "
            "--hard-dereference to store their files.",
            file.name,
            groups.ignored_links,
        )


def _describe_cut(cut: EOFError, position: int, samples: int) -> str:
    if isinstance(cut, UnfilledError):
        return f"the tar holds only zeros after {samples:,} whole samples"
    return f"the tar is cut short near byte {position:,}, after {samples:,} whole samples"


def _identity(key: str) -> str:
    return key.removeprefix("./")


def _may_lie_inside_another(member: Member) -> bool:
    """Links and the small files of a folder such as `__meta__/` do not part a sample."""
    is_metadata = is_in_metadata_folder(member.name) and member.size <= MOST_BYTES_ASIDE
    return member.kind.endswith("link") or is_metadata


class _Draft:
    """The sample whose members are being read."""

    def __init__(self, key: str, options: ReadOptions) -> None:
        self.key, self.identity = key, _identity(key)
        self.fields: dict[str, bytes] = {}
        self.names: set[str] = set()  # in lower case, as WebDataset's reader compares them
        self.symbolic_links: dict[str, SampleError] = {}
        self.has_file = False
        self._unread: dict[str, SampleError] = {}
        self._problem: SampleError | None = None
        self._options, self._bytes = options, 0
        if options.limit_names and name_bytes(key) > MAX_KEY_BYTES:
            self.key = shortened(key)
            self._problem = SampleError("too_large", f"the key is over {MAX_KEY_BYTES:,} bytes")
        self.is_over_a_limit = self._problem is not None

    def add(self, field: str, member: Member, tar: TarReader) -> None:
        self.has_file |= not member.kind.endswith("link")
        if self.is_over_a_limit:
            return
        if detail := self._passed_limit(field):
            self._problem, self.is_over_a_limit = SampleError("too_large", detail), True
            return
        if member.kind == "symbolic link":
            self.symbolic_links[field] = _unreadable(field, member)
            return
        limit = self._options.max_member_bytes
        if field.lower() in self.names:
            detail = f"the sample has the field {field} twice"
            self._problem = self._problem or SampleError("duplicate_key", detail, field)
        elif member.kind != "file":
            self._unread[field] = _unreadable(field, member)
        elif member.size > limit:
            detail = f"the member has {member.size:,} bytes; see --max-member-mb"
            self._unread[field] = SampleError("too_large", detail, field)
        elif self._bytes + member.size > SAMPLE_LIMIT_IN_MEMBERS * limit:
            detail = f"the sample is over {SAMPLE_LIMIT_IN_MEMBERS} × --max-member-mb"
            self._problem = self._problem or SampleError("too_large", detail, field)
        else:
            self.fields[field] = tar.read()
            self._bytes += member.size
        self.names.add(field.lower())

    def sample(self) -> Sample:
        if self._problem:
            return Sample(self.key, {} if self.is_over_a_limit else self.fields, self._problem)
        unread = self._unread if self.names else self.symbolic_links
        return Sample(self.key, self.fields, next(iter(unread.values()), None), unread)

    def _passed_limit(self, field: str) -> str | None:
        if not self._options.limit_names:
            return None
        if name_bytes(field) > MAX_FIELD_NAME_BYTES:
            return f"the name of the field {shortened(field)} is over {MAX_FIELD_NAME_BYTES} bytes"
        if len(self.names) + len(self.symbolic_links) >= MAX_FIELDS:
            return (
                f"the sample has over {MAX_FIELDS:,} fields; if they are separate images with "
                "dots in their names, make the shards with shardtok ingest"
            )
        return None


def _unreadable(field: str, member: Member) -> SampleError:
    detail = f"the member is a {member.kind}; make the tar {_REMEDIES[member.kind]}"
    return SampleError("unreadable_member", detail, field)


class _Groups:
    """Gathers members into samples, and tells a scattered sample from a key that repeats."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._current: _Draft | None = None
        self._aside: dict[str, _Draft] = {}
        self._seen: dict[str, frozenset[str]] = {}
        self._shared: dict[frozenset[str], frozenset[str]] = {}
        self._last_names: frozenset[str] | None = None
        # Keys that have had only dropped fields so far. Those may lie anywhere.
        self._only_dropped: dict[str, Sample] = {}
        self.samples = self.ignored_links = 0

    @property
    def last_looks_whole(self) -> bool:
        """Whether the sample being read has the fields of the one before it."""
        return self._current is not None and self._current.names == self._last_names

    def add(self, key: str, field: str, member: Member, tar: TarReader) -> Iterator[Sample]:
        identity, draft = _identity(key), self._current
        if draft is None or draft.identity != identity:
            if identity not in self._aside and len(self._aside) == MOST_KEYS_ASIDE:
                yield from self._close_drafts()
            draft = self._aside.pop(identity, None) or _Draft(key, self._options)
            if _may_lie_inside_another(member):
                self._aside[identity] = draft
            else:
                yield from self._close_drafts()
                self._current = draft
        draft.add(field, member, tar)

    def finish(self) -> Iterator[Sample]:
        yield from self._close_drafts()
        self.samples += len(self._only_dropped)
        yield from self._only_dropped.values()

    def _close_drafts(self) -> Iterator[Sample]:
        for draft in filter(None, (self._current, *self._aside.values())):
            yield from self._close(draft)
        self._current, self._aside = None, {}

    def _close(self, draft: _Draft) -> Iterator[Sample]:
        names, sample = frozenset(draft.names), draft.sample()
        earlier = self._seen.get(draft.identity)
        if earlier is not None and not draft.has_file:
            self.ignored_links += len(names) + len(draft.symbolic_links)
            return
        self.ignored_links += len(draft.symbolic_links) if names else 0
        if names and names.issubset(self._options.drop) and not draft.is_over_a_limit:
            if earlier is None:
                self._only_dropped[draft.identity] = Sample(draft.key, dict.fromkeys(names, b""))
            return
        self._only_dropped.pop(draft.identity, None)
        if earlier is None:
            if draft.has_file and not draft.is_over_a_limit:
                self._seen[draft.identity] = self._shared.setdefault(names, names)
        elif not draft.is_over_a_limit:
            sample = Sample(draft.key, draft.fields, _repeated(draft.key, earlier, names))
        self._last_names = names
        self.samples += 1
        yield sample


def _repeated(key: str, earlier: frozenset[str], names: frozenset[str]) -> SampleError:
    if names.isdisjoint(earlier):
        raise ShardError(
            "scattered_samples",
            f"{key}.{min(earlier)} and {key}.{min(names)} lie apart in the tar, so "
            "images would lose their captions; make it again with tar --sort=name, or from "
            "the folder with shardtok ingest",
        )
    detail = "an earlier sample of the shard has this key"
    return SampleError("duplicate_key", detail, min(names & earlier))
