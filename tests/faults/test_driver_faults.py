"""The real command is killed, interrupted, paused, and started twice."""

import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest

import pipeline
from pipeline.errors import LeaseError
from pipeline.output import lease
from pipeline.output.layout import Output
from tests.support.commands import COMMAND, shardtok, wait_until
from tests.support.corpus import sample_members, shard_bytes, write_tar
from tests.support.faults import faulty_decoder, marked, visitors


class Held:
    """A run that has finished three shards, and is held in the fourth."""

    def __init__(self, corpus, out, model, gate):
        members = sample_members(1, 3)
        members["0010002.jpg"] = marked(members["0010002.jpg"], "gate", gate)
        write_tar(corpus / "00001.tar", members)
        self.options = {"input": corpus, "output": out, "model": model, "cpus_per_worker": 2}
        self.flags = [f"--{k.replace('_', '-')}={v}" for k, v in self.options.items()]
        self.out, self.gate, self.family = out, gate, []

    def start(self, executor):
        self.process = subprocess.Popen(
            [*COMMAND, "run", *self.flags, "--executor", executor],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, **faulty_decoder()},
            start_new_session=True,
        )
        self.family = [psutil.Process(self.process.pid)]
        wait_until(lambda: visitors(self.gate) and len(self.receipts()) == 3)
        self.family += self.family[0].children(recursive=True)

    def receipts(self):
        return list(self.out.glob("_meta/receipts/*.json"))

    def survivors(self):
        def lives(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

        return [process for process in self.family if lives(process)]

    def rerun(self, **options):
        return pipeline.run(pipeline.Job(**{**self.options, **options}, executor="inline"))

    def assert_ends_as_a_clean_run(self):
        assert self.rerun().shards["processed"] == 1
        self.rerun(output=self.out.with_name("clean"))
        assert shard_bytes(self.out) == shard_bytes(self.out.with_name("clean"))


@pytest.fixture
def held(corpus, out, tiny_model, tmp_path):
    run = Held(corpus, out, tiny_model, tmp_path / "gate")
    yield run
    for process in run.survivors():
        process.kill()


def test_after_sigkill_a_rerun_does_only_what_was_in_flight(held, monkeypatch):
    held.start("ray")
    held.process.kill()
    held.process.wait()
    wait_until(lambda: not held.survivors(), 30)
    assert len(shard_bytes(held.out)) == 3
    monkeypatch.setattr(lease.time, "sleep", lambda _: pytest.fail("the lease was watched"))
    with lease.hold_lease(Output.at(str(held.out))):
        monkeypatch.undo()
    held.assert_ends_as_a_clean_run()


@pytest.mark.parametrize(
    ("number", "send", "executor"),
    [
        (signal.SIGTERM, os.killpg, "ray"),
        (signal.SIGINT, os.killpg, "ray"),
        (signal.SIGTERM, os.kill, "inline"),
    ],
    ids=["term", "ctrl-c", "inline"],
)
def test_a_signal_ends_the_run_cleanly(held, number, send, executor):
    held.start(executor)
    send(held.process.pid, number)
    _, errors = held.process.communicate(timeout=15)
    assert held.process.returncode == 128 + number, errors
    assert "Run the same command again" in errors
    assert "Traceback" not in errors
    wait_until(lambda: not held.survivors(), 5)
    assert lease.current_holder(Output.at(str(held.out))) is None
    assert len(json.loads((held.out / "index.json").read_text())["shardlist"]) == 3
    (record,) = held.out.glob("_meta/runs/*")
    assert json.loads(record.read_text())["outcome"] == "interrupted"
    held.assert_ends_as_a_clean_run()


def test_a_second_run_exits_3_and_the_first_goes_on(held):
    held.start("inline")
    second = shardtok("run", *held.flags)
    assert second.returncode == 3
    assert f"process {held.process.pid}" in second.stderr
    (held.gate / "open").touch()
    assert held.process.wait(60) == 0


def test_a_paused_run_loses_its_lease_and_then_writes_nothing(held, monkeypatch):
    held.start("inline")
    held.process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(lease, "WATCH_SECONDS", 2)
    held.assert_ends_as_a_clean_run()

    def stamps():
        return {path: path.stat().st_mtime_ns for path in held.out.rglob("*") if path.is_file()}

    before = stamps()
    (held.gate / "open").touch()
    held.process.send_signal(signal.SIGCONT)
    assert held.process.wait(60) == 3
    assert stamps() == before


@pytest.mark.parametrize("clock", [0, 4e9], ids=["long ago", "in the future"])
def test_a_dead_runs_lease_is_taken_whatever_its_clock_said(s3, monkeypatch, clock):
    monkeypatch.setattr(lease, "WATCH_SECONDS", 1)
    output = Output.at(s3)
    holder = {"host": "elsewhere", "pid": os.getpid(), "pid_space": "another", "time": clock}
    output.storage.put(output.path("_meta/leases/00000007.json"), json.dumps(holder).encode())
    with lease.hold_lease(output) as taken:
        assert taken.number == 8
        with pytest.raises(LeaseError):
            lease.Claim(output, 7).check()
