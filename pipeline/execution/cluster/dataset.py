"""The Ray dataset: a row for each shard, mapped over a pool of actors."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow
import ray.data
from ray.data.block import BlockMetadata

from pipeline.execution.cluster.actors import WorkerActor
from pipeline.execution.cluster.internals import ExecutorHandle, let_tasks_run_ahead
from pipeline.execution.cluster.placement import Placement
from pipeline.execution.signals import process_is_ending
from pipeline.execution.tracker import SHARDS_AT_ONCE
from pipeline.storage import redact

MOST_INIT_DEATHS = 20
"""In a row, until a worker has started. It ends a run whose actors cannot even import us."""
CANCEL_SECONDS = 60
LEAST_ROWS_AHEAD = 256
POLL_SECONDS = 0.1
_ROW_BYTES = 8


class RowNumbers(ray.data.Datasource):
    """The numbers from 0, in order, made shortly before workers show them to the tracker.

    `from_items` would make every row before the first shard starts, at over 1 ms each. It also
    could not add one for a shard that another worker must take over.
    """

    def __init__(self, tracker: Any, ahead: int) -> None:
        super().__init__()
        self._tracker, self._ahead = tracker, ahead

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        about = BlockMetadata(None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(partial(_rows, self._tracker, self._ahead), about)]


def _rows(tracker: Any, ahead: int) -> Iterator[pyarrow.Table]:
    made = 0
    while (wanted := ray.get(tracker.rows_wanted.remote(ahead))) is not None:
        for number in range(made, wanted):
            yield pyarrow.table({"number": [number]})
        made = max(made, wanted)
        time.sleep(POLL_SECONDS)


class DatasetThread(threading.Thread):
    """Runs the dataset beside the main thread, which must stay free for signals."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(name="ray-data", daemon=True)
        self.error: str | None = None
        self.ended = threading.Event()
        """Use this and not `join`: after a signal in `join`, `is_alive` is false too early."""
        self.executor = ExecutorHandle(dataset)
        self._dataset = dataset

    def run(self) -> None:
        try:
            for _ in self._dataset.iter_internal_ref_bundles():
                pass
        except Exception as error:
            self.error = last_line(error)
        finally:
            self.ended.set()

    def cancel(self) -> None:
        """Waits for the thread, since a later Ray call from it would join some other cluster."""
        for _ in range(0 if process_is_ending() else 10 * CANCEL_SECONDS):
            if self.ended.is_set():
                return
            self.executor.shut_down()
            self.ended.wait(0.1)


def build_dataset(
    shards: int, placement: Placement, first_size: int, tracker: Any, verbose: bool
) -> Any:
    ahead = max(LEAST_ROWS_AHEAD, 2 * SHARDS_AT_ONCE * first_size)
    # One task makes the rows, so they keep their order. It runs on the driver's node, so no lost
    # node holds any, and it asks for no core, since the workers may have them all.
    dataset = ray.data.read_datasource(
        RowNumbers(tracker, ahead),
        override_num_blocks=1,
        num_cpus=0,
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )
    _configure(dataset.context, verbose)
    let_tasks_run_ahead(dataset.context, ahead)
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
    # A block goes whole to one actor, so no two rows may be joined into one.
    context.target_max_block_size = _ROW_BYTES - 1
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
