"""Real actors that are killed, crash, hang or cannot start."""

import os
import signal
from functools import partial

import pytest

from tests.support import standin
from tests.support.corpus import read_tar, sample_members, shard_bytes, write_tar
from tests.support.faults import marked, visitors


@pytest.fixture
def on_ray(job, ray_address):
    return partial(job, executor="ray", address=ray_address)


@pytest.fixture
def plant(corpus, tmp_path):
    def plant(fault, shard=1):
        members, folder = sample_members(shard, 6), tmp_path / fault
        name = f"{shard:03d}0002.jpg"
        members[name] = marked(members[name], fault, folder)
        write_tar(corpus / f"{shard:05d}.tar", members)
        return folder

    return plant


def test_a_killed_workers_shards_are_redone(on_ray, plant, clean, out):
    gate = plant("gate")

    def kill(_progress):
        if visitors(gate) and not (gate / "open").exists():
            os.kill(visitors(gate)[0], signal.SIGKILL)
            (gate / "open").touch()

    summary = on_ray(on_progress=kill, retries=0)
    assert (summary.exit_status, summary.samples["written"]) == (0, 24)
    assert len(visitors(gate)) == 2
    assert shard_bytes(out) == clean()


def test_a_sample_that_always_crashes_is_skipped_alone(on_ray, plant, clean, out):
    plant("segfault", shard=1)
    plant("segfault-once", shard=3)
    summary = on_ray(retries=0)
    assert summary.exit_status == 0
    assert summary.reasons("skipped") == {"crashed_worker": 1}
    example = summary.skip_examples["crashed_worker"]
    assert (example["shard"], example["key"]) == ("00001.tar", "0010002")
    assert "Segmentation fault" in example["detail"]
    written, expected = shard_bytes(out), clean()
    assert [name for name in expected if written[name] != expected[name]] == ["00001.tar"]
    assert len(read_tar(out / "00001.tar")) == 5 * 4


def test_a_decode_that_always_hangs_fails_only_its_shard(on_ray, plant, out):
    folder = plant("hang")
    summary = on_ray(stall_timeout=3, retries=0, decode_threads=1)
    assert [(each["shard"], each["reason"]) for each in summary.failed] == [
        ("00001.tar", "stalled")
    ]
    assert sorted(shard_bytes(out)) == ["00000.tar", "00002.tar", "00003.tar"]
    assert len(visitors(folder)) == 2


def test_a_hang_that_holds_the_gil_is_ended_too(on_ray, plant, clean, out):
    folder = plant("freeze-once")
    assert on_ray(stall_timeout=3).exit_status == 0
    assert visitors(folder)
    assert shard_bytes(out) == clean()


def test_waiting_for_a_slow_device_is_no_stall(on_ray, corpus):
    slow = partial(standin.SimulatedEncoder, tokens_per_second=150)
    summary = on_ray(input=corpus / "00000.tar", encoder=slow, stall_timeout=2)
    assert summary.run_seconds["device"] > 3
    assert (summary.exit_status, summary.this_run.get("retries")) == (0, None)


def test_a_worker_is_replaced_after_a_device_error(on_ray, clean, out, tmp_path):
    engine = partial(standin.BreakingEncoder, broken=tmp_path / "broken")
    assert on_ray(encoder=engine, retries=0).exit_status == 0
    assert (tmp_path / "broken").exists()
    assert shard_bytes(out) == clean()


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        (standin.raise_while_loading, "the driver is too old"),
        (standin.exit_while_loading, "ended while it loaded"),
    ],
    ids=["raises", "exits"],
)
def test_a_worker_that_cannot_start_stops_the_run(on_ray, engine, cause):
    summary = on_ray(encoder=engine)
    assert (summary.exit_status, summary.shards["pending"]) == (1, 4)
    assert cause in summary.stopped
