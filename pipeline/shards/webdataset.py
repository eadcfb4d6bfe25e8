"""The WebDataset format: a tar whose members are grouped into samples by their keys."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator

from pipeline.errors import SampleError, ShardError
from pipeline.shards.sample import InputFile, ReadOptions, Sample
from pipeline.shards.tar import Member, TarReader, UnfilledError

log = logging.getLogger(__name__)

SHARD_SUFFIX = re.compile(r"\.(tgz|tar(\.(gz|bz2|xz|zst))?)$", re.IGNORECASE)
# A compressed shard could otherwise fill memory with many members under one key.
SAMPLE_LIMIT_IN_MEMBERS = 4
METADATA_FOLDER = re.compile(r"__[^/]*__($|/)")


def split_name(name: str) -> tuple[str, str] | None:
    """A member's key and field, or None for a name that belongs to no sample."""
    stem, dot, field = name.rpartition("/")[2].partition(".")
    if not stem or not dot or METADATA_FOLDER.match(name):
        return None
    return name[: -len(field) - 1], field


def read_samples(file: InputFile, options: ReadOptions) -> Iterator[Sample]:
    tar = TarReader(file.stream)
    seen = _SeenKeys()
    draft: _Draft | None = None
    links = 0
    # tar stores a file that it has met before as a hard link, which may be a sample's caption.
    early_link: tuple[str, str, Member] | None = None
    try:
        for member in tar:
            parts = split_name(member.name)
            if parts is None or member.kind == "other":
                continue
            key, field = parts
            links += member.kind.endswith("link")
            if member.kind == "symbolic link":
                continue
            if draft is None or draft.identity != _identity(key):
                if member.kind == "hard link":
                    early_link = key, field, member
                    continue
                yield from seen.finish(draft)
                draft = _Draft(key, options.max_member_bytes)
                if early_link and early_link[0] == key:
                    draft.add(*early_link[1:], tar)
            draft.add(field, member, tar)
    except EOFError as cut:
        if tar.saw_every_member:
            yield from seen.finish(draft)
        detail = _describe_cut(cut, tar.position, len(seen))
        if not seen:
            raise ShardError("truncated_shard", f"{detail}; copy the shard again") from None
        if not options.allow_truncated:
            advice = "copy the shard again, or keep those samples with --allow-truncated"
            raise ShardError("truncated_shard", f"{detail}; {advice}") from None
        options.on_cut(detail)
    else:
        yield from seen.finish(draft)
    if not seen:
        cause = "only links; make it with tar --dereference" if links else "no file named KEY.FIELD"
        raise ShardError("empty_shard", f"the tar holds {cause}")
    if links:
        log.warning("Ignored links in a shard: %d. tar --dereference stores their files.", links)


def _describe_cut(cut: EOFError, position: int, samples: int) -> str:
    if isinstance(cut, UnfilledError):
        return f"the tar holds only zeros after {samples:,} whole samples"
    return f"the tar is cut short near byte {position:,}, after {samples:,} whole samples"


def _identity(key: str) -> str:
    return key.removeprefix("./")


class _Draft:
    """The sample whose members are being read."""

    def __init__(self, key: str, max_member_bytes: int) -> None:
        self.key, self.identity = key, _identity(key)
        self.fields: dict[str, bytes] = {}
        self.names: set[str] = set()  # in lower case, as WebDataset's reader compares them
        self.problem: SampleError | None = None
        self._max_member_bytes = max_member_bytes
        self._bytes = 0

    def add(self, field: str, member: Member, tar: TarReader) -> None:
        fault = self._fault(field, member)
        self.names.add(field.lower())
        if fault is None:
            self.fields[field] = tar.read()
            self._bytes += member.size
        elif self.problem is None:
            self.problem = SampleError(*fault, field)

    def _fault(self, field: str, member: Member) -> tuple[str, str] | None:
        limit = self._max_member_bytes
        if field.lower() in self.names:
            return "duplicate_key", f"the sample has the field {field} twice"
        if member.kind != "file":
            remedy = "with --hard-dereference" if member.kind == "hard link" else "without --sparse"
            return "unreadable_member", f"the member is a {member.kind}; make the tar {remedy}"
        if member.size > limit:
            return "too_large", f"the member has {member.size:,} bytes; see --max-member-mb"
        if self._bytes + member.size > SAMPLE_LIMIT_IN_MEMBERS * limit:
            return "too_large", f"the sample is over {SAMPLE_LIMIT_IN_MEMBERS} × --max-member-mb"
        return None


class _SeenKeys:
    """Tells a key that returns with other fields (scattered) from one that repeats itself."""

    def __init__(self) -> None:
        self._fields: dict[str, frozenset[str]] = {}
        self._shared: dict[frozenset[str], frozenset[str]] = {}
        self._samples = 0

    def __len__(self) -> int:
        return self._samples

    def finish(self, draft: _Draft | None) -> Iterator[Sample]:
        if draft is None:
            return
        names, problem = frozenset(draft.names), draft.problem
        earlier = self._fields.get(draft.identity)
        if earlier is None:
            self._fields[draft.identity] = self._shared.setdefault(names, names)
        elif names.isdisjoint(earlier):
            raise ShardError(
                "scattered_samples",
                f"{draft.key}.{min(earlier)} and {draft.key}.{min(names)} lie apart in the tar, so "
                "images would lose their captions; make it again with tar --sort=name, or from "
                "the folder with shardtok ingest",
            )
        else:
            detail = "an earlier sample of the shard has this key"
            problem = SampleError("duplicate_key", detail, min(names & earlier))
        self._samples += 1
        yield Sample(draft.key, draft.fields, problem)
