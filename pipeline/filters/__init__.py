"""Rules that leave samples out before anything is decoded. Each file here holds one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from pipeline.shards.sample import Sample


class SampleFilter(Protocol):
    """Called from several threads. It must survive plain `pickle`, for an isolated attempt."""

    @property
    def recipe(self) -> Mapping[str, Any]:
        """What decides its answers, by option. For a file that is a digest, and not its path."""

    def __call__(self, shard: str, sample: Sample) -> str | None:
        """None keeps the sample. A word filters it, and is the reason in the receipt."""
