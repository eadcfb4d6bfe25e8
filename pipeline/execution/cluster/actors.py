"""The two actors: the tracker, and the one that Ray Data makes of each worker."""

from __future__ import annotations

import logging
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, cast

import ray

from pipeline import __version__
from pipeline.errors import ShardtokError, UsageError
from pipeline.execution.cluster.endpoint import Endpoint
from pipeline.execution.cluster.nodes import Paths, check_paths, live_nodes
from pipeline.execution.cluster.placement import Placement
from pipeline.execution.runner import Runner
from pipeline.execution.task import RunContext
from pipeline.execution.tracker import Tracker
from pipeline.execution.watchdog import AbandonedError, watch
from pipeline.resources import Resources
from pipeline.storage import redact

REPORT_SECONDS = 0.5


@dataclass(frozen=True)
class ActorConfig:
    """Workers fetch it from the tracker. It may hold secrets, and Ray logs operators' arguments."""

    context: bytes
    """Pickled, since what it imports may depend on `home`."""
    placement: Placement
    paths: Paths
    home: str | None
    """The user's, where Ray was started under another."""
    endpoint: Endpoint
    version: str = __version__


class TrackerActor(Tracker):
    def __init__(self, config: ActorConfig, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._config = config

    def config(self) -> ActorConfig:
        return self._config


class _Remote:
    """Calls an actor's methods as if it were here."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            while True:
                try:
                    return ray.get(getattr(self._actor, name).remote(*arguments))
                except ray.exceptions.ActorUnavailableError:
                    time.sleep(1)
                except ray.exceptions.RayError:
                    raise AbandonedError("the driver is gone") from None

        return call


class WorkerActor:
    def __init__(self, tracker_actor: Any) -> None:
        runtime, tracker = ray.get_runtime_context(), cast(TrackerActor, _Remote(tracker_actor))
        actor, node = runtime.get_actor_id(), runtime.get_node_id()
        tracker.starting(actor, node)
        # Never closed: the worker lasts as long as the actor's process.
        self._held = ExitStack()
        try:
            self._runner = _start(tracker, node, self._held)
        except Exception as error:
            other = ShardtokError(redact(f"{type(error).__name__}: {error}"))
            tracker.started(actor, error if isinstance(error, ShardtokError) else other)
            raise
        self._runner.report()
        tracker.started(actor, None)
        threading.Thread(target=self._keep_reporting, daemon=True).start()

    def __call__(self, row: dict[str, int]) -> dict[str, int]:
        self._runner.run(int(row["shard"]))
        return row

    def _keep_reporting(self) -> None:
        with suppress(AbandonedError):
            while True:
                time.sleep(REPORT_SECONDS)
                self._runner.report()
        self._runner.abandon()


def _start(tracker: TrackerActor, node_id: str, held: ExitStack) -> Runner:
    config = tracker.config()
    if config.version != __version__:
        raise UsageError(
            f"the node {socket.gethostname()} has shardtok {__version__}, and the driver has "
            f"{config.version}. Install the same release on both."
        )
    if config.home:
        os.environ["HOME"] = config.home
    config.endpoint.adopt()
    check_paths(config.paths)
    context: RunContext = pickle.loads(config.context)
    logs = _collect_logs(context.task.options.verbose)
    node = next(node for node in live_nodes() if node.id == node_id)
    resources = Resources(
        "cuda" if config.placement.gpus else "cpu", config.placement.cores_on(node)
    )
    worker = held.enter_context(context.task.open_worker(resources))
    runner = Runner(worker, context, tracker, node_id, lambda: os._exit(1), logs)
    watch(runner, context.task.options.stall_timeout)
    return runner


def _collect_logs(verbose: bool) -> list[tuple[int, str]]:
    """Our own lines reach the driver through the tracker, so that Ray's can stay off."""
    lines: list[tuple[int, str]] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append((max(record.levelno, logging.INFO), redact(self.format(record))))

    logger = logging.getLogger("pipeline")
    logger.handlers, logger.propagate = [Collector()], False
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    return lines
