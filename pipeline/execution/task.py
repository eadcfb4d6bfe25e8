"""What the executor is asked to do. `run`, `pack` and `export` differ only in their task."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from pipeline.execution.attempt import Attempt
from pipeline.job.execution import Execution
from pipeline.output.layout import Output
from pipeline.shards.discover import Inputs
from pipeline.storage import Storage


@dataclass(frozen=True)
class Seat:
    """A worker's share of its node."""

    device: str
    """`cpu`, `cuda`, or `auto` for a GPU if there is one."""
    cores: int


class Worker(Protocol):
    def process(self, attempt: Attempt) -> None:
        """Turns `attempt.stream` into files of `attempt.spool`. Two calls may run at once.

        A ShardError fails the shard for good. Any other error is retried.
        """


@dataclass(frozen=True)
class Task:
    kind: str
    output: Output
    inputs: Inputs
    input_storage: Storage
    recipe: Mapping[str, Any]
    make_worker: Callable[[Seat], Worker]
    """Picklable. It is called once in each actor."""
    options: Execution
    wants_gpu: bool = False
    input_root: str | None = None
    codebook_size: int | None = None
    models: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    paths: Mapping[str, str] = field(default_factory=dict)
    """By flag, the local paths besides input and output that workers must see too."""


@dataclass(frozen=True)
class Orders:
    """What a worker needs to know of its run."""

    task: Task
    fingerprint: str
    lease: int
    run: str
