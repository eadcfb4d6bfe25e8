"""Joins a Ray cluster, or starts one on this machine that ends with the run."""

from __future__ import annotations

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from pipeline.errors import UsageError
from pipeline.execution.loopback import RAY_ENVIRONMENT, RAY_RESOURCES, quiet_home
from pipeline.job.execution import Execution
from pipeline.storage import redact

OBJECT_STORE_BYTES = 200 << 20
"""Only the shards' numbers pass through it."""
CONNECT_SECONDS = 10
_QUIET = {
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_DATA_LOG_LEVEL": "CRITICAL",
    "RAY_SCHEDULER_EVENTS": "0",
}


@contextmanager
def connected(options: Execution) -> Iterator[bool]:
    """Yields whether the cluster is this run's own. A program's open connection is used as it is."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield False
        return
    address = options.address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if address == "local":
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardtok-ray-"))
            variables = {
                **RAY_ENVIRONMENT,
                "HOME": quiet_home(Path(home)),
                "PYTHONUSERBASE": site.getuserbase(),
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
            }
            settings = {
                "resources": dict(RAY_RESOURCES),
                "include_dashboard": False,
                "object_store_memory": OBJECT_STORE_BYTES,
                "_node_ip_address": "127.0.0.1",
            }
        else:
            _check_address(address)
            variables, settings = {}, {}
        stack.callback(_shut_down)
        _init(address, variables, settings, options.verbose)
        yield address == "local"


def _init(address: str, variables: Mapping[str, str], settings: Any, verbose: bool) -> None:
    with mock.patch.dict(os.environ, {**({} if verbose else _QUIET), **variables}):
        import ray
        import ray.data

        try:
            # Ray's own handler would end the process on SIGTERM, with the lease still held.
            with mock.patch("ray._private.utils.set_sigterm_handler"):
                ray.init(
                    address,
                    log_to_driver=verbose,
                    logging_level=logging.INFO if verbose else logging.CRITICAL,
                    **settings,
                )
        except Exception as error:
            what = "start Ray" if address == "local" else f"join the Ray cluster {redact(address)}"
            raise UsageError(f"cannot {what}: {' '.join(str(error).split())}") from None


def _shut_down() -> None:
    if ray := sys.modules.get("ray"):
        ray.shutdown()
        # The next cluster of this process has another token.
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def _check_address(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if "://" in address:
        raise UsageError(
            f"the Ray address {redact(address)} is that of a dashboard or of Ray Client. Give "
            "HOST:PORT or auto on a node of the cluster; from outside it, use `ray job submit`."
        )
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or "it should be HOST:PORT, or auto"
        cause = "no answer" if isinstance(error, TimeoutError) else cause
        raise UsageError(f"no Ray cluster answers at {address}: {cause}.") from None
