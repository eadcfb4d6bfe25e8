"""All that decides a sample's fate and fields in `select`, without a look at other samples."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.filters.candidate import Candidate
from pipeline.filters.duplicates import dedup_paths
from pipeline.filters.holdout import Holdout
from pipeline.filters.join import Join
from pipeline.filters.removals import Removals
from pipeline.filters.selection import Entries, Selection
from pipeline.filters.user_files import UserFile
from pipeline.job.select import SelectOptions
from pipeline.output.layout import Output
from pipeline.output.samples import StoredSample


@dataclass(frozen=True)
class Rules:
    selection: Selection
    join: Join | None
    dedup: str | None
    removals: Removals

    @classmethod
    def open(cls, options: SelectOptions, to: Output) -> Rules:
        """Without the removal lists, which are read where they are needed."""
        holdout = []
        if options.holdout and options.split:
            holdout.append(Holdout(options.holdout, options.split, options.by or "sha256"))
        join = None
        if options.join is not None:
            join = Join.open(UserFile.find("--join", options.join, to), options.by or "key", to)
        return cls(Selection.open(options, to, holdout), join, options.dedup, Removals())

    @property
    def entries(self) -> dict[str, Entries]:
        return {**self.selection.entries, **({"join": self.join} if self.join else {})}

    @property
    def paths(self) -> set[str]:
        joined = {self.join.by} if self.join else set()
        return self.selection.paths | joined | (dedup_paths(self.dedup) if self.dedup else set())

    @property
    def required(self) -> dict[str, str]:
        joined = {self.join.by: "--by"} if self.join else {}
        dedup = dict.fromkeys(dedup_paths(self.dedup) if self.dedup else (), "--dedup")
        return self.selection.required | joined | dedup

    def judge(self, shard: str, sample: StoredSample) -> tuple[Candidate, str, str | None]:
        """The sample after the join, its status, and the reason. It may raise SampleError."""
        candidate = Candidate.stored(shard, sample)
        if self.removals and Candidate.stored(shard, sample, with_dropped=True) in self.removals:
            return candidate, "removed", None
        if self.join and self.join.apply(candidate) and candidate in self.removals:
            return candidate, "removed", None
        reason = self.selection(candidate)
        return candidate, "filtered" if reason else "written", reason
