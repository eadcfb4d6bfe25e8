"""What the executor is asked to do. `run`, `pack` and `export` differ only in their task."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from pipeline.job.execution import Execution
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest
from pipeline.output.spool import Spool
from pipeline.resources import Resources
from pipeline.shards.discover import Inputs
from pipeline.shards.sample import InputFile
from pipeline.storage import Storage

if TYPE_CHECKING:
    from pipeline.execution.attempt import Attempt


class Worker(Protocol):
    def process(self, attempt: Attempt, file: InputFile, spool: Spool) -> None:
        """Turns one input shard into its output files. Two calls may run at once.

        A ShardError fails the shard for good. Any other error is retried.
        """


OpenWorker = Callable[[Resources], AbstractContextManager[Worker]]


@dataclass(frozen=True)
class Task:
    output: Output
    manifest: Manifest
    """What a new output would say of itself. An existing one must agree with it."""
    inputs: Inputs
    input_storage: Storage
    open_worker: OpenWorker
    """Picklable. It is entered once in each actor."""
    options: Execution
    wants_gpu: bool = False
    input_root: str | None = None
    """`--input-root`, if it was given."""
    trash_days: float = 0.0
    """How long a sound shard is kept after it has left the output."""
    paths: Mapping[str, str] = field(default_factory=dict)
    """By flag, the local paths besides input and output that workers must see too."""


@dataclass(frozen=True)
class RunContext:
    """What a worker needs to know of its run."""

    task: Task
    fingerprint: str
    lease: int
    run: str
