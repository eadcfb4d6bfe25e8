"""Rules that leave samples out before anything is decoded. Each file here holds one."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any, Protocol

from pipeline.filters.candidate import Candidate


class SampleFilter(Protocol):
    """Called from several threads. It must survive plain `pickle`, for an isolated attempt."""

    @property
    def recipe(self) -> Mapping[str, Any]:
        """What decides its answers, by option. For a file that is a digest, and not its path."""

    @property
    def paths(self) -> Set[str]:
        """The names that it reads, such as `width` or `json.uid`."""

    def __call__(self, sample: Candidate) -> str | None:
        """None keeps the sample. A word filters it, and is the reason in the sample table."""
