"""Ray Data hands the shards to a pool of actors, while the driver listens to the tracker."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Generator
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import ray.data
from ray import cloudpickle

from pipeline.errors import ShardtokError, UsageError
from pipeline.execution.cluster import nodes
from pipeline.execution.cluster.actors import ActorConfig, TrackerActor
from pipeline.execution.cluster.dataset import DatasetThread, build_dataset, last_line
from pipeline.execution.cluster.endpoint import Endpoint
from pipeline.execution.cluster.metrics import Metrics
from pipeline.execution.cluster.placement import Cluster, Placement, place
from pipeline.execution.plan import Plan
from pipeline.execution.probes import ProbeCheck
from pipeline.execution.roster import PoolSize
from pipeline.execution.task import RunContext
from pipeline.execution.updates import Update
from pipeline.wording import counted

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
END_SECONDS = 3.0
FIRST_WARNING_SECONDS = 15.0
NEXT_WARNING_SECONDS = 300.0


def run_pool(context: RunContext, plan: Plan, is_own: bool) -> Generator[Update]:
    task, shards, cluster = context.task, plan.todo, nodes.look_at_cluster(is_own)
    placement = place(task.options, task.wants_gpu, len(shards), cluster)
    _announce(placement, cluster, task.wants_gpu and task.options.gpus_per_worker is None)
    paths = {} if is_own else nodes.local_paths(context, shards)
    home = os.fspath(Path.home()) if is_own else None
    endpoint = Endpoint.of_driver(task.options.storage_options)
    config = ActorConfig(cloudpickle.dumps(context), placement, paths, home, endpoint)
    first, room = placement.first_size(cluster), placement.room_in(cluster)
    size = PoolSize(min(first, room), placement.most, cluster.can_add_gpus or not room)
    probes = ProbeCheck.for_plan(plan)
    tracker = ray.remote(num_cpus=0, scheduling_strategy=nodes.on_this_node())(TrackerActor).remote(
        config, shards, plan.failed_before, task.options.retries, probes, size, nodes.live_node_ids
    )
    thread = None
    try:
        if paths and (hosts := [node for node in cluster.nodes if placement.room_on(node)]):
            nodes.check_paths_on(hosts, paths)
        dataset = build_dataset(len(shards), placement, first, tracker, task.options.verbose)
        thread = DatasetThread(dataset)
        thread.start()
        yield from _listen(tracker, thread, placement, Metrics(str(task.output)), is_own)
    finally:
        # A worker asks the tracker before each upload, so this stops all writing.
        with suppress(Exception):
            ray.kill(tracker)
        if thread:
            thread.cancel()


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
    tracker: Any, thread: DatasetThread, placement: Placement, metrics: Metrics, is_own: bool
) -> Generator[Update]:
    warn_at = time.monotonic() + FIRST_WARNING_SECONDS
    while True:
        had_ended = thread.ended.is_set()
        update = _poll(tracker)
        metrics.add(update)
        if update.workers:
            # A pool of a fixed size starts no other actor, so one broken node would end the run.
            thread.executor.tolerate_failed_starts()
        yield replace(update, waiting_for=_waiting_for(update, placement))
        if update.finished:
            # The dataset does not end by itself while it waits to restart an actor on a lost node.
            thread.ended.wait(END_SECONDS)
            return
        if had_ended:
            if thread.error:
                raise ShardtokError(f"Ray Data failed: {thread.error}")
            return
        if update.workers or update.loading:
            warn_at = time.monotonic() + FIRST_WARNING_SECONDS
        elif time.monotonic() > warn_at:
            warn_at = time.monotonic() + NEXT_WARNING_SECONDS
            _warn_of_no_workers(placement, nodes.look_at_cluster(is_own))
        thread.ended.wait(POLL_SECONDS)


def _waiting_for(update: Update, placement: Placement) -> str:
    if update.workers:
        return ""
    if update.loading:
        return f"{counted(update.loading, 'worker')} to load"
    if update.retired:
        return "another worker, as those that it has are retired"
    if any(map(placement.room_on, nodes.live_nodes())):
        return "a worker's process to start"
    return f"a node with {placement.needs()}"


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


def _warn_of_no_workers(placement: Placement, cluster: Cluster) -> None:
    free = ray.available_resources()
    if not placement.room_in(cluster):
        log.warning("No worker can be placed. %s Waiting for nodes.", placement.shortage(cluster))
    elif not cluster.is_own and (
        free.get("GPU", 0) < placement.gpus or free.get("CPU", 0) < placement.cpus
    ):
        log.warning(
            "No worker has started yet. Each needs %g GPUs and %g CPUs; %s, of which %g and %g "
            "are free. Other jobs hold the rest, or workers of this run that are still starting.",
            *(placement.gpus, placement.cpus, cluster, free.get("GPU", 0), free.get("CPU", 0)),
        )
