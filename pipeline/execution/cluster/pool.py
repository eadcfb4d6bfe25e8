"""Ray Data hands the shards to a pool of actors, while the driver listens to the tracker."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Generator
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
import ray.data
from ray import cloudpickle

from pipeline.errors import ShardtokError, UsageError
from pipeline.execution.cluster import nodes
from pipeline.execution.cluster.actors import ActorConfig, TrackerActor, own_endpoint
from pipeline.execution.cluster.dataset import Flow, build_dataset, last_line
from pipeline.execution.cluster.metrics import Metrics
from pipeline.execution.cluster.placement import Cluster, Placement, place
from pipeline.execution.plan import Plan
from pipeline.execution.task import RunContext
from pipeline.execution.tracker import Update

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
FIRST_COMPLAINT_SECONDS = 15.0
NEXT_COMPLAINT_SECONDS = 300.0


def run_pool(context: RunContext, plan: Plan, is_own: bool) -> Generator[Update]:
    task, shards, cluster = context.task, plan.todo, nodes.look_at_cluster(is_own)
    placement = place(task.options, task.wants_gpu, len(shards), cluster)
    _announce(placement, cluster, task.wants_gpu and task.options.gpus_per_worker is None)
    paths = {} if is_own else nodes.local_paths(context, shards)
    home = os.fspath(Path.home()) if is_own else None
    config = ActorConfig(cloudpickle.dumps(context), placement, paths, home, own_endpoint())
    here = nodes.on_node(ray.get_runtime_context().get_node_id())
    tracker = ray.remote(num_cpus=0, scheduling_strategy=here)(TrackerActor).remote(
        config, shards, plan.failed_before, task.options.retries, nodes.live_node_ids
    )
    flow = Flow()
    try:
        if paths and (hosts := [node for node in cluster.nodes if placement.room_on(node)]):
            nodes.check_paths_on(hosts, paths)
        size = placement.first_size(cluster)
        flow.begin(build_dataset(len(shards), placement, size, tracker, task.options.verbose))
        yield from _listen(tracker, flow, placement, Metrics(str(task.output)), is_own)
    finally:
        # A worker asks the tracker before each upload, so this stops all writing.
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
    tracker: Any, flow: Flow, placement: Placement, metrics: Metrics, is_own: bool
) -> Generator[Update]:
    complain_at = time.monotonic() + FIRST_COMPLAINT_SECONDS
    while True:
        was_alive = flow.is_alive()
        update = _poll(tracker)
        metrics.add(update)
        if update.workers:
            flow.bear_failed_starts()
        yield update
        if not was_alive:
            if flow.error:
                raise ShardtokError(f"Ray Data failed: {flow.error}")
            return
        if update.workers or update.loading:
            complain_at = time.monotonic() + FIRST_COMPLAINT_SECONDS
        elif time.monotonic() > complain_at:
            complain_at = time.monotonic() + NEXT_COMPLAINT_SECONDS
            _complain(placement, nodes.look_at_cluster(is_own))
        flow.join(POLL_SECONDS)


def _poll(tracker: Any) -> Update:
    answer = tracker.poll.remote().future()
    while not wait([answer], POLL_SECONDS).done:
        pass
    try:
        return answer.result()
    except ray.exceptions.RayError as error:
        raise ShardtokError(
            f"the tracker on the driver's node was lost: {last_line(error)}"
        ) from None


def _complain(placement: Placement, cluster: Cluster) -> None:
    free = ray.available_resources()
    if not placement.room_in(cluster):
        log.warning("No worker can be placed. %s Waiting for nodes.", placement.shortage(cluster))
    elif not cluster.is_own and (
        free.get("GPU", 0) < placement.gpus or free.get("CPU", 0) < placement.cpus
    ):
        log.warning(
            "No worker has started yet. Each needs %g GPUs and %g CPUs; %s, of which %g and %g "
            "are free.",
            *(placement.gpus, placement.cpus, cluster, free.get("GPU", 0), free.get("CPU", 0)),
        )
