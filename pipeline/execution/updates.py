"""What workers tell the tracker, and what the tracker tells the driver."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pipeline.errors import ShardtokError
from pipeline.output.ledger import LedgerEntry
from pipeline.output.probe import StoredProbe
from pipeline.shards.naming import Shard


@dataclass(frozen=True)
class WorkerId:
    name: str
    """Its machine and its GPU, for people. A worker that Ray starts again there has the same."""
    node: str
    actor: str = ""
    """The same across restarts, wherever they are. Actors that share a GPU share a name."""
    process: str = ""


@dataclass(frozen=True)
class Assignment:
    shard: Shard
    isolated: bool


@dataclass(frozen=True)
class Failure:
    """Why an attempt failed. A `final` one would happen again on the same worker."""

    reason: str
    detail: str
    final: bool = False
    stop: ShardtokError | None = None
    """If this is not one worker's fault, it ends the run with this error."""


@dataclass(frozen=True)
class Heartbeat:
    """A worker's report of itself."""

    totals: Mapping[str, float] = field(default_factory=dict)
    """Since it started: counts, and seconds by stage under `seconds:STAGE`."""
    bytes_done: int = 0
    """Of the shards that it has in flight."""
    logs: Sequence[tuple[int, str]] = ()


@dataclass(frozen=True)
class Update:
    """For the driver. `outcomes`, `logs` and `probe` are what is new since it last asked."""

    outcomes: Sequence[tuple[str, LedgerEntry | Failure]] = ()
    logs: Sequence[tuple[int, str]] = ()
    totals: Mapping[str, float] = field(default_factory=dict)
    bytes_done: int = 0
    workers: int = 0
    loading: int = 0
    stop: ShardtokError | None = None
    finished: bool = False
    """Every shard is done, or has failed for good."""
    probe: StoredProbe | None = None
    retired: Mapping[str, str] = field(default_factory=dict)
    """Why, by the worker's name."""
    slow: Mapping[str, str] = field(default_factory=dict)
    waiting_for: str = ""
    """Added by the executor while no worker runs."""
