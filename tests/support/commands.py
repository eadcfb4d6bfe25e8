"""The real command, in a real process."""

import io
import json
import logging
import os
import socket
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

COMMAND = [sys.executable, "-m", "pipeline"]


class Finished(subprocess.CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


def shardtok(*arguments, env=None, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        **options,
    )
    return Finished(done.args, done.returncode, done.stdout, done.stderr)


def shardtok_here(*arguments):
    """The command in this process, which spares a start of Python and torch for each call."""
    from pipeline.cli.app import main

    out, err, status = io.StringIO(), io.StringIO(), 0
    log = logging.getLogger("pipeline")
    with (
        mock.patch.object(sys, "argv", ["shardtok", *map(str, arguments)]),
        mock.patch.multiple(log, handlers=[], propagate=log.propagate, level=log.level),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return Finished(arguments, status, out.getvalue(), err.getvalue())


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports
