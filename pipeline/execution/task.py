"""The executor's task. `run`, `select`, `pack` and `export` differ only in their task."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from pipeline.job.execution import Execution
from pipeline.output.attachments import Attachment
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest
from pipeline.output.spool import Spool
from pipeline.output.state import OutputState
from pipeline.output.summary import Summary
from pipeline.output.writer import OutputWriter
from pipeline.resources import Resources
from pipeline.shards.discover import Inputs
from pipeline.shards.naming import Shard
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


class Hooks:
    """What a task may add to the driver's steps. They run under the lease, and are not pickled."""

    def before_planning(self, writer: OutputWriter) -> None:
        """The output has not been listed yet, and may have no manifest."""

    def outdated(self, state: OutputState, shards: Collection[str]) -> Set[str]:
        """Of these finished shards, those to do again even if their input is unchanged."""
        return frozenset()

    def for_shards(self, task: Task, state: OutputState, shards: Sequence[Shard]) -> Task:
        """The task as the workers get it, now that their shards are known."""
        return task

    def conclude(self, summary: Summary, state: OutputState) -> Summary:
        """After a run that did some shards."""
        return summary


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
    hooks: Hooks = field(default_factory=Hooks)
    attachments: Sequence[Attachment] = ()


@dataclass(frozen=True)
class RunContext:
    """What a worker needs to know of its run."""

    task: Task
    fingerprint: str
    lease: int
    run: str
