"""Joins a Ray cluster, or a Ray of this run's own."""

from __future__ import annotations

import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from pipeline.errors import UsageError
from pipeline.execution import signals
from pipeline.execution.cluster import internals
from pipeline.execution.cluster.local import UV_SWITCH, local_ray
from pipeline.execution.loopback import RAY_ENVIRONMENT
from pipeline.job.execution import Execution
from pipeline.storage import redact

CONNECT_SECONDS = 10
_QUIET = {"RAY_BACKEND_LOG_LEVEL": "fatal", "RAY_DATA_LOG_LEVEL": "CRITICAL"}


@contextmanager
def connected(options: Execution) -> Iterator[bool]:
    """Yields whether the cluster is this run's own. A program's open connection is kept."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield False
        return
    address = options.address or os.environ.get("RAY_ADDRESS") or "local"
    variables = {} if options.verbose else _QUIET
    with ExitStack() as stack:
        if is_own := address == "local":
            secret = secrets.token_hex(32)
            wait_for_address = stack.enter_context(local_ray(secret, options.verbose))
            variables = {**variables, **RAY_ENVIRONMENT, "RAY_AUTH_TOKEN": secret}
        else:
            _check_address(address)
        with _environment(variables):
            import ray.data  # noqa: F401  (It takes seconds, as starting Ray does.)

            if not options.verbose:
                stack.enter_context(internals.muted_events())
            stack.callback(_disconnect)
            _join(wait_for_address() if is_own else address, options.verbose)
        yield is_own


def _join(address: str, verbose: bool) -> None:
    import ray

    internals.forget_cluster_secret()
    try:
        with _keeping_our_handler(), ExitStack() as stack:
            if not verbose:
                stack.enter_context(_muted_stderr())
            if UV_SWITCH not in os.environ:
                stack.enter_context(internals.no_uv_upload())
            level = logging.INFO if verbose else logging.CRITICAL
            ray.init(address, log_to_driver=verbose, logging_level=level)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"cannot join the Ray cluster {redact(address)}: {cause}") from None


def _disconnect() -> None:
    # A thread that is still inside Ray when it shuts down ends the process with status 1.
    if not signals.process_is_ending():
        with _keeping_our_handler():
            sys.modules["ray"].shutdown()
        internals.forget_cluster_secret()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Touches no other variable, since the lease's thread may be reading its credentials."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _keeping_our_handler() -> Iterator[None]:
    """Ray's handlers, in Python and in C++, would end the process with the lease still held."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with internals.no_sigterm_handler():
            yield
    finally:
        if handler is not None and signals.in_main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _muted_stderr() -> Iterator[None]:
    """For the lines that Ray's C++ prints before it has read its log level."""
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as original:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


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
