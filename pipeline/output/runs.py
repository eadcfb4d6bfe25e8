"""What a run records of itself: its progress while it goes, and its outcome."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from pipeline import __version__
from pipeline.output.layout import META
from pipeline.storage import redact

RUNS = META + "runs/"
RUN_COUNTS = {
    "images": "Images tokenized, once for each view.",
    "reused": "Images whose ids were reused, once for each view.",
    "tokens": "Tokens made.",
}
"""The counts, besides those of samples, that a run totals as it goes and exports as metrics."""
RUN_LIBRARIES = ("shardtok", "python", "ray", "torch", "pillow", "numpy", "s3fs")


@dataclass(frozen=True)
class RunRecord:
    run: str
    started_at: float
    options: Mapping[str, Any]
    versions: Mapping[str, str]
    hardware: Mapping[str, Any]
    outcome: str = "running"
    """Then done, failed, stopped or interrupted. A run that was killed stays `running`."""
    cause: str = ""
    finished_at: float | None = None
    totals: Mapping[str, Any] = field(default_factory=dict)
    seconds: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    """Of this run's shards. One that failed counts as done. The lease carries it, for `status`."""

    shards_done: int
    shards_total: int
    images: int = 0
    images_per_second: float = 0.0
    seconds_left: float | None = None
    workers: int = 0
    share: float = 0.0
    """Of the input's bytes."""
    waiting_for: str = ""
    """While no worker runs: what has to happen first, in words."""


def progress_count(totals: Mapping[str, float]) -> int:
    """What `Progress.images` counts. Tasks that see no images, such as packing, count samples."""
    return int(totals.get("images", 0) + totals.get("reused", 0) or totals.get("written", 0))


def run_path(run: str) -> str:
    return f"{RUNS}{run}.json"


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_secrets(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_secrets(each) for each in value]
    return redact(value) if isinstance(value, str) else value


def library_versions(*names: str) -> dict[str, str]:
    """Of those that are installed. None is imported."""
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            own = {"shardtok": __version__, "python": platform.python_version()}
            versions[name] = own.get(name) or metadata.version(name)
    return versions
