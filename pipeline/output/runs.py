"""The record that each run leaves of itself."""

from __future__ import annotations

import platform
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from pipeline import __version__
from pipeline.job.execution import Execution
from pipeline.output.layout import META, Output
from pipeline.output.records import to_json
from pipeline.storage import redact

RUNS = META + "runs/"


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

    def put(self, output: Output, guard: Callable[[], None]) -> None:
        output.storage.put(output.path(f"{RUNS}{self.run}.json"), to_json(self, indent=2), guard)


def without_secrets(options: Execution) -> dict[str, Any]:
    def clean(value: Any) -> Any:
        if isinstance(value, list):
            return [clean(each) for each in value]
        return redact(value) if isinstance(value, str) else value

    return {key: clean(value) for key, value in options.model_dump(mode="json").items()}


def library_versions(*names: str) -> dict[str, str]:
    """Of those that are installed. None is imported."""
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            own = {"shardtok": __version__, "python": platform.python_version()}
            versions[name] = own.get(name) or metadata.version(name)
    return versions
