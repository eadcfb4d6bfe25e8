import os
import shlex
import signal
import subprocess
import sys
import threading
from functools import partial

import pytest

from tests.support.commands import COMMAND
from tests.support.corpus import shard_bytes
from tests.support.standin import SimulatedEncoder


def test_under_uv_run_the_current_folder_is_no_runtime_environment(
    corpus, tiny_model, out, tmp_path
):
    """Ray knows `uv run` by an ancestor's command line, which a shell imitates here."""
    here = tmp_path / "project"
    here.mkdir()
    flags = f"--input={corpus}/00000.tar", f"--output={out}", f"--model={tiny_model}"
    (here / "run").write_text(f"{shlex.join([*COMMAND, 'run', *flags])}\nexit $?\n")
    done = subprocess.run(
        ["uv", "run", sys.executable],
        executable="/bin/sh",
        cwd=here,
        capture_output=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert list(shard_bytes(out)) == ["00000.tar"]


def test_an_interrupted_call_leaves_the_program_as_it_was(job, ray_address, monkeypatch):
    before, removed, unset = set(os.environ), [], os.unsetenv
    monkeypatch.setattr(os, "unsetenv", lambda name: removed.append(name.decode()) or unset(name))
    signal_soon = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))

    def interrupt(progress):
        if progress.workers and signal_soon.ident is None:
            signal_soon.start()

    slow = partial(SimulatedEncoder, tokens_per_second=10)
    with pytest.raises(KeyboardInterrupt):
        job(executor="ray", address=ray_address, encoder=slow, on_progress=interrupt)
    # A dataset that outlived the connection would start a Ray of its own.
    assert all(each.ended.is_set() for each in threading.enumerate() if each.name == "ray-data")
    assert not sys.modules["ray"].is_initialized()
    assert removed and before.isdisjoint(removed)
