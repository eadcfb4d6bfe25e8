"""Every private name of Ray's that shardtok uses. Each function says what happens without it."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

log = logging.getLogger(__name__)

PRINT_EVENT = "ray._private.worker:print_to_stdstream"
SET_SIGTERM_HANDLER = "ray._private.utils:set_sigterm_handler"
UV_HOOK_IS_ON = "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV"
SECRET_CACHE = "ray._raylet:AuthenticationTokenLoader"
CLUSTER_STATE = "ray._private.state:state"


def muted_events() -> AbstractContextManager[None]:
    """Ray prints the loss of nodes and actors whatever `log_to_driver` says. Else those show."""
    return _replaced(PRINT_EVENT, lambda *_, **__: None)


def no_sigterm_handler() -> AbstractContextManager[None]:
    """Else Ray's handler is in place until the caller restores its own."""
    return _replaced(SET_SIGTERM_HANDLER, lambda handler: None)


def no_uv_upload() -> AbstractContextManager[None]:
    """Under `uv run`, Ray uploads the current folder and builds an environment from it.

    It reads its switch on import, which may be past. Else the user must set that variable.
    """
    return _replaced(UV_HOOK_IS_ON, False)


def forget_cluster_secret() -> None:
    """Ray reads RAY_AUTH_TOKEN once in a process. Else a second local Ray cannot be joined."""
    with _optional():
        pkgutil.resolve_name(SECRET_CACHE).instance().reset_cache()


def autoscaler_has_gpus() -> bool:
    """Else a cluster with CPUs and no GPU yet gets GPU workers only if the job asks for them."""
    try:
        most = pkgutil.resolve_name(CLUSTER_STATE).get_max_resources_from_cluster_config()
        return bool(most and most.get("GPU", 0) > 0)
    except Exception as error:  # It is also a request, which may fail in any way.
        log.debug("Ray does not say what its autoscaler can add: %s", error)
        return False


def start_at_zero(counter: Any) -> None:
    """`inc` refuses zero. Else a counter is exported only from its first increment."""
    with _optional():
        counter._record(0)


def let_tasks_run_ahead(context: Any, blocks: int) -> None:
    """Ray Data collects a task's blocks ten times a second. Else it gets two each time."""
    with _optional():
        buffered = context._max_num_blocks_in_streaming_gen_buffer
        context._max_num_blocks_in_streaming_gen_buffer = max(buffered, blocks)


def is_in_job_folder(path: str) -> bool:
    """Whether it lies in Ray's copy of `--working-dir`. Else such an output is not refused."""
    return "/runtime_resources/working_dir_files/" in path


class ExecutorHandle:
    """Reaches the executor of a running dataset, which Ray keeps to itself."""

    def __init__(self, dataset: Any) -> None:
        self._executors: list[Any] = []
        with _optional():
            create = dataset._create_executor

            def create_and_keep() -> Any:
                self._executors.append(create())
                return self._executors[-1]

            dataset._create_executor = create_and_keep

    def shut_down(self) -> None:
        """Also before the first row. Else the dataset ends when its actors miss the tracker."""
        for executor in self._executors:
            with suppress(Exception):
                if executor.is_alive():
                    executor.shutdown(force=True)

    def tolerate_failed_starts(self) -> None:
        """Else actors that keep failing to start on one broken node end the run, with the cause."""
        with _optional():
            for executor in self._executors:
                for operator in executor._topology:
                    operator.data_context.max_consecutive_actor_init_deaths = -1


@contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        log.debug("this Ray differs from the one that shardtok was tested with: %s", error)


@contextmanager
def _replaced(name: str, value: Any) -> Iterator[None]:
    module, _, attribute = name.partition(":")
    original = None
    with _optional():
        original = pkgutil.resolve_name(name)
    if original is None:
        yield
        return
    setattr(pkgutil.resolve_name(module), attribute, value)
    try:
        yield
    finally:
        setattr(pkgutil.resolve_name(module), attribute, original)
