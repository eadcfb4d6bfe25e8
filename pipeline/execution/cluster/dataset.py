"""The Ray dataset: a row for each shard, mapped over a pool of actors."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress
from typing import Any

import ray.data

from pipeline.execution.cluster.actors import WorkerActor
from pipeline.execution.cluster.placement import Placement
from pipeline.execution.runner import SHARDS_AT_ONCE
from pipeline.execution.signals import process_is_ending
from pipeline.storage import redact

log = logging.getLogger(__name__)

MOST_INIT_DEATHS = 20
"""In a row, until a worker has started. It ends a run whose actors cannot even import us."""
MANY_SHARDS = 5000
CANCEL_SECONDS = 60


class Flow(threading.Thread):
    """Runs the dataset beside the main thread, which must stay free for signals."""

    def __init__(self) -> None:
        super().__init__(name="ray-data", daemon=True)
        self.error: str | None = None
        self._executors: list[Any] = []

    def begin(self, dataset: Any) -> None:
        self._dataset = dataset
        create = dataset._create_executor

        # Ray offers no way to end a dataset that has not given its first row.
        def create_and_keep() -> Any:
            self._executors.append(create())
            return self._executors[-1]

        dataset._create_executor = create_and_keep
        self.start()

    def run(self) -> None:
        try:
            for _ in self._dataset.iter_internal_ref_bundles():
                pass
        except Exception as error:
            self.error = last_line(error)

    def bear_failed_starts(self) -> None:
        """Else one broken node would end the run, since a steady pool starts no other actor."""
        for executor in self._executors:
            for operator in executor._topology:
                operator.data_context.max_consecutive_actor_init_deaths = -1

    def cancel(self) -> None:
        """Waits for the thread, since a later call of Ray's from it would join some cluster."""
        for _ in range(0 if process_is_ending() else 10 * CANCEL_SECONDS):
            if not self.is_alive():
                return
            for executor in self._executors:
                if executor.is_alive():
                    with suppress(Exception):
                        executor.shutdown(force=True)
            self.join(0.1)


def build_dataset(
    shards: int, placement: Placement, first_size: int, tracker: Any, verbose: bool
) -> Any:
    if shards >= MANY_SHARDS:
        log.info("Handing %s shards to Ray Data, at about 1 ms each.", f"{shards:,}")
    rows = [{"shard": index} for index in range(shards)]
    dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
    _configure(dataset.context, verbose)
    # With no more shards than workers, one that took two would leave another idle.
    at_once = SHARDS_AT_ONCE if shards > first_size else 1
    strategy = ray.data.ActorPoolStrategy(
        min_size=placement.least,
        max_size=placement.most,
        initial_size=first_size,
        max_tasks_in_flight_per_actor=at_once,
        max_concurrent_calls_per_actor=at_once,
        enable_true_multi_threading=True,
    )
    return dataset.map(
        WorkerActor,
        fn_constructor_args=(tracker,),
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


def last_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return redact(lines[-1] if lines else type(error).__name__)
