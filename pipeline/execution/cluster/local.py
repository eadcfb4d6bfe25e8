"""A Ray for one run, on loopback, kept by a process of its own.

The keeper ends every process of that Ray when its standard input closes, so also when the driver is
killed. No signal reaches them: the driver needs its Ray until it has stopped cleanly.
"""

from __future__ import annotations

import os
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import psutil

from pipeline.errors import UsageError
from pipeline.execution.loopback import RAY_ENVIRONMENT, RAY_RESOURCES, quiet_home

UV_SWITCH = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
OBJECT_STORE_BYTES = 200 << 20
"""Only the shards' numbers pass through it."""


@contextmanager
def local_ray(secret: str, verbose: bool) -> Iterator[Callable[[], str]]:
    """Yields a function that waits for its address."""
    variables = {
        **RAY_ENVIRONMENT,
        "RAY_AUTH_TOKEN": secret,
        UV_SWITCH: "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONUSERBASE": site.getuserbase(),
    }

    def wait_for_address() -> str:
        word, _, rest = cast(IO[str], keeper.stdout).readline().strip().partition(" ")
        if word != "address":
            raise UsageError(f"cannot start Ray: {rest or 'it ended'}. --verbose shows more.")
        return rest

    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if verbose else subprocess.DEVNULL,
        text=True,
        env={**os.environ, **variables},
        start_new_session=True,
    ) as keeper:
        try:
            yield wait_for_address
        finally:
            # A line, because a process that the program has forked may hold the pipe open.
            with suppress(OSError):
                os.write(cast(IO[str], keeper.stdin).fileno(), b"\n")
            keeper.wait()


def _keep() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    home = tempfile.TemporaryDirectory(prefix="shardtok-ray-")
    os.environ["HOME"] = quiet_home(Path(home.name))
    watcher = threading.Thread(target=_end_with_driver, args=(home.cleanup,))
    watcher.start()
    try:
        print("address", _start_head(), file=answer, flush=True)
    except Exception as error:
        print("error", *str(error).split(), file=answer, flush=True)
    watcher.join()


def _start_head() -> str:
    import ray

    context = ray.init(
        "local",
        resources=dict(RAY_RESOURCES),
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    )
    return str(context.address_info["gcs_address"])


def _end_with_driver(clean_up: Callable[[], None]) -> None:
    os.read(0, 1)
    family: set[psutil.Process] = set()
    # Stopped first, so that none can start another or be orphaned while we look.
    while new := set(psutil.Process().children(recursive=True)) - family:
        family |= new
        for process in new:
            with suppress(psutil.Error):
                process.suspend()
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    with suppress(OSError):
        clean_up()
    os._exit(0)


if __name__ == "__main__":
    _keep()
