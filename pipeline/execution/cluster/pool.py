"""Ray Data hands the shards to a pool of actors, while the driver listens to the tracker."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Collection, Generator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
import ray.data
from ray import cloudpickle

from pipeline.errors import ShardtokError, UsageError
from pipeline.execution.cluster import nodes
from pipeline.execution.cluster.actors import Brief, TrackerActor, WorkerActor, own_endpoint
from pipeline.execution.cluster.metrics import Metrics
from pipeline.execution.cluster.placement import Cluster, Placement, place
from pipeline.execution.runner import SHARDS_AT_ONCE
from pipeline.execution.task import Orders
from pipeline.execution.tracker import News
from pipeline.shards.naming import Shard
from pipeline.storage import redact

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
FIRST_COMPLAINT_SECONDS = 15.0
NEXT_COMPLAINT_SECONDS = 300.0
MOST_INIT_DEATHS = 20
"""In a row. Spot nodes cause some. The tracker stops a run whose workers cannot load sooner."""
MANY_SHARDS = 5000


def run_pool(
    orders: Orders, shards: Sequence[Shard], failed_before: Collection[str], is_own: bool
) -> Generator[News]:
    task, cluster = orders.task, nodes.look_at_cluster(is_own)
    placement = place(task.options, task.wants_gpu, len(shards), cluster)
    _announce(placement, cluster, task.wants_gpu and task.options.gpus_per_worker is None)
    paths = {} if is_own else nodes.local_paths(orders, shards)
    home = os.fspath(Path.home()) if is_own else None
    brief = Brief(cloudpickle.dumps(orders), placement, paths, home, own_endpoint())
    here = nodes.on_node(ray.get_runtime_context().get_node_id())
    tracker = ray.remote(num_cpus=0, scheduling_strategy=here)(TrackerActor).remote(
        brief, shards, failed_before, task.options.retries, nodes.live_node_ids
    )
    flow = _Flow(len(shards), placement, tracker, task.options.verbose)
    try:
        if paths and (hosts := [node for node in cluster.nodes if placement.room_on(node)]):
            nodes.check_paths_on(hosts, paths)
        flow.start()
        yield from _listen(tracker, flow, placement, Metrics(str(task.output)), is_own)
    finally:
        # Without the tracker's word no worker puts anything.
        with suppress(Exception):
            ray.kill(tracker)
        flow.cancel()


def _announce(placement: Placement, cluster: Cluster, chose_device: bool) -> None:
    room = placement.room_in(cluster)
    if cluster.is_own and not room:
        raise UsageError(placement.shortage(cluster))
    if room < placement.least:
        going_on = f"Starting with {room}" if room else "Waiting for nodes"
        log.warning("%s %s.", placement.shortage(cluster), going_on)
    elif chose_device and not placement.gpus:
        level = logging.INFO if cluster.is_own else logging.WARNING
        log.log(level, "There is no GPU, so CPUs do the work: %s.", cluster)


def _listen(
    tracker: Any, flow: _Flow, placement: Placement, metrics: Metrics, is_own: bool
) -> Generator[News]:
    complain_at = time.monotonic() + FIRST_COMPLAINT_SECONDS
    while True:
        was_alive = flow.is_alive()
        news = _ask_for_news(tracker)
        metrics.update(news)
        yield news
        if not was_alive:
            if flow.error:
                raise ShardtokError(f"Ray Data failed: {flow.error}")
            return
        if news.workers or news.loading or not flow.is_built:
            complain_at = time.monotonic() + FIRST_COMPLAINT_SECONDS
        elif time.monotonic() > complain_at:
            complain_at = time.monotonic() + NEXT_COMPLAINT_SECONDS
            _complain(placement, nodes.look_at_cluster(is_own))
        flow.join(POLL_SECONDS)


def _ask_for_news(tracker: Any) -> News:
    answer = tracker.news.remote().future()
    while not wait([answer], POLL_SECONDS).done:
        pass
    try:
        return answer.result()
    except ray.exceptions.RayError as error:
        raise ShardtokError(f"the tracker on the driver's node was lost: {_gist(error)}") from None


def _complain(placement: Placement, cluster: Cluster) -> None:
    free = ray.available_resources()
    if not placement.room_in(cluster):
        log.warning("No worker can be placed. %s Waiting for nodes.", placement.shortage(cluster))
    elif not cluster.is_own and (
        free.get("GPU", 0) < placement.gpus or free.get("CPU", 0) < placement.cpus
    ):
        log.warning(
            "No worker has started yet. Each needs %g GPUs and %g CPUs; %s, of which %g and %g are free.",
            *(placement.gpus, placement.cpus, cluster, free.get("GPU", 0), free.get("CPU", 0)),
        )


class _Flow(threading.Thread):
    """Runs the dataset beside the main thread, which must stay free for signals."""

    def __init__(self, shards: int, placement: Placement, tracker: Any, verbose: bool) -> None:
        super().__init__(name="ray-data", daemon=True)
        self._shards, self._placement, self._tracker = shards, placement, tracker
        self._verbose = verbose
        self._executors: list[Any] = []
        self._cancelled = self.is_built = False
        self.error: str | None = None

    def run(self) -> None:
        try:
            dataset = self._build()
            self.is_built = True
            # Ray offers no way to end a dataset that has not given its first row.
            create = dataset._create_executor
            dataset._create_executor = lambda: self._keep(create())
            for _ in dataset.iter_internal_ref_bundles():
                pass
        except Exception as error:
            self.error = _gist(error)

    def cancel(self) -> None:
        self._cancelled = True
        if self.is_alive():
            for executor in self._executors:
                ending = threading.Thread(target=executor.shutdown, args=(True,), daemon=True)
                ending.start()
                ending.join(3)

    def _keep(self, executor: Any) -> Any:
        self._executors.append(executor)
        if self._cancelled:
            raise ShardtokError("cancelled")
        return executor

    def _build(self) -> Any:
        placement = self._placement
        if self._shards >= MANY_SHARDS:
            log.info("Handing %s shards to Ray Data, at about 1 ms each.", f"{self._shards:,}")
        rows = [{"shard": index} for index in range(self._shards)]
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        _configure(dataset.context, self._verbose)
        # With no more shards than workers, one that took two would leave another idle.
        at_once = SHARDS_AT_ONCE if self._shards > placement.least else 1
        strategy = ray.data.ActorPoolStrategy(
            min_size=placement.least,
            max_size=placement.most,
            max_tasks_in_flight_per_actor=at_once,
            max_concurrent_calls_per_actor=at_once,
            enable_true_multi_threading=True,
        )
        return dataset.map(
            WorkerActor,
            fn_constructor_args=(self._tracker,),
            compute=strategy,
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
        )


def _configure(context: Any, verbose: bool) -> None:
    context.enable_progress_bars = False
    context.print_on_execution_start = verbose
    # The watchdog judges progress by samples. A shard may take any time.
    context.execution_no_progress_timeout_s = -1
    context.max_consecutive_actor_init_deaths = MOST_INIT_DEATHS
    # Actors queue no work ahead, so the pool is never more than fully used.
    context.autoscaling_config.actor_pool_util_upscaling_threshold = 1.0


def _gist(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return redact(lines[-1] if lines else type(error).__name__)
