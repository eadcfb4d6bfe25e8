"""The two actors: the tracker, and the one that Ray Data makes of each worker."""

from __future__ import annotations

import logging
import os
import pickle
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, cast

import ray

from pipeline import __version__
from pipeline.errors import UsageError
from pipeline.execution.cluster.endpoint import Endpoint
from pipeline.execution.cluster.nodes import Paths, check_paths, live_nodes
from pipeline.execution.cluster.placement import Placement
from pipeline.execution.runner import Runner, await_assignment, start_error
from pipeline.execution.task import RunContext
from pipeline.execution.tracker import Tracker
from pipeline.execution.updates import WorkerId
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
    """It never raises while it starts. Ray would not start it again, and its rows would fail.

    A retired actor stays alive, so that no other worker is placed on its GPU.
    """

    def __init__(self, tracker_actor: Any) -> None:
        self._tracker = cast(TrackerActor, _Remote(tracker_actor))
        self._id, self._loading = _identify(), True
        self._runner: Runner | None = None
        # Never closed: the worker lasts as long as the actor's process.
        self._held = ExitStack()
        may_load = self._tracker.starting(self._id)
        threading.Thread(target=self._keep_reporting, daemon=True).start()
        try:
            if may_load:
                self._runner = _start(self._tracker, self._id, self._held)
        except Exception as error:
            self._tracker.start_failed(self._id, start_error(error))
        self._loading = False
        if not self._runner:
            self._restart_unless_retired()

    def __call__(self, row: dict[str, int]) -> dict[str, int]:
        if self._runner:
            self._runner.run(int(row["number"]))
        else:
            await_assignment(self._tracker, int(row["number"]), self._id)
        return row

    def _restart_unless_retired(self) -> None:
        """A new process, since a failed start may have left CUDA unusable in this one."""
        if not self._tracker.idle(self._id):
            os._exit(1)

    def _keep_reporting(self) -> None:
        with suppress(AbandonedError):
            while True:
                time.sleep(REPORT_SECONDS)
                if self._loading:
                    self._tracker.idle(self._id)
                elif self._runner:
                    self._runner.report()
                else:
                    self._restart_unless_retired()
        if self._runner:
            self._runner.abandon()


def _identify() -> WorkerId:
    runtime = ray.get_runtime_context()
    actor, node = runtime.get_actor_id(), runtime.get_node_id()
    gpus = ",".join(map(str, ray.get_gpu_ids()))
    # Several nodes may have one host name. The end of an actor's id is the job's.
    part = f"GPU {gpus}" if gpus else f"actor {actor[:8]}"
    name = f"{socket.gethostname()} (node {node[:8]}, {part})"
    return WorkerId(name, node, actor, secrets.token_hex(8))


def _start(tracker: TrackerActor, identity: WorkerId, held: ExitStack) -> Runner:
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
    node = next(node for node in live_nodes() if node.id == identity.node)
    resources = Resources(
        "cuda" if config.placement.gpus else "cpu", config.placement.cores_on(node)
    )
    worker = held.enter_context(context.task.open_worker(resources))
    runner = Runner(worker, context, tracker, identity, lambda: os._exit(1), logs)
    runner.start()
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
