"""A cluster whose nodes are processes, with declared GPUs."""

import logging
import os

import psutil
import pytest

from pipeline.errors import UsageError
from tests.support.cluster import ray_cluster
from tests.support.commands import wait_until
from tests.support.corpus import sample_members, shard_bytes, write_tar
from tests.support.faults import marked, visitors


@pytest.fixture(scope="module")
def head():
    with ray_cluster(num_cpus=1) as cluster:
        yield cluster


@pytest.fixture
def cluster(head):
    yield head
    for node in list(head.cluster.worker_nodes):
        head.remove_node(node)
    wait_until(lambda: sum(node["Alive"] for node in head.cluster.global_state.node_table()) == 1)


@pytest.fixture
def gate(corpus, tmp_path):
    members = sample_members(1, 6)
    members["0010002.jpg"] = marked(members["0010002.jpg"], "gate", tmp_path / "gate")
    write_tar(corpus / "00001.tar", members)
    return tmp_path / "gate"


def node_of(cluster, pid):
    above = {process.pid for process in psutil.Process(pid).parents()}
    nodes = cluster.cluster.worker_nodes
    return next(node for node in nodes if node.all_processes["raylet"][0].process.pid in above)


@pytest.mark.parametrize(("workers", "losses"), [(2, 1), (1, 2)], ids=["no spare", "spare"])
def test_a_lost_nodes_shards_are_redone_without_retries(
    job, clean, corpus, out, cluster, gate, workers, losses, monkeypatch
):
    # Some rows are on the node when it is lost, some are queued, and most are not made yet.
    monkeypatch.setattr("pipeline.execution.cluster.dataset.LEAST_ROWS_AHEAD", 1)
    for number in range(4, 24):
        write_tar(corpus / f"{number:05d}.tar", sample_members(number, 1))
    for _ in range(losses + 1):
        cluster.add_node(num_cpus=1, num_gpus=1)
    lost = []

    def remove_node(_progress):
        if len(lost) < losses and (fresh := set(visitors(gate)) - set(lost)):
            lost.append(fresh.pop())
            cluster.remove_node(node_of(cluster, lost[-1]))
            if len(lost) == losses:
                (gate / "open").touch()

    summary = job(
        executor="ray", address=cluster.address, workers=workers, retries=0, on_progress=remove_node
    )
    assert (summary.exit_status, len(lost)) == (0, losses)
    assert shard_bytes(out) == clean()


def test_a_pool_says_what_it_lacks_and_starts_when_a_gpu_joins(job, cluster, out, monkeypatch):
    lines = []
    monkeypatch.setattr(logging.getLogger("pipeline"), "handlers", [handler := logging.Handler()])
    handler.emit = lambda record: lines.append(record.getMessage())

    def add_gpu(progress):
        if not cluster.cluster.worker_nodes:
            assert any(
                "each with 1 GPU" in line and "has 0 GPUs and 1 CPU" in line for line in lines
            )
            assert (progress.workers, progress.waiting_for) == (0, "a node with 1 GPU")
            cluster.add_node(num_cpus=1, num_gpus=1)

    summary = job(executor="ray", address=cluster.address, workers="1:4", on_progress=add_gpu)
    (node,) = cluster.cluster.worker_nodes
    assert summary.exit_status == 0
    assert all(node.node_id in path.read_text() for path in out.glob("_meta/receipts/*"))


@pytest.mark.parametrize("option", ["input", "output", "model"])
def test_a_path_that_only_the_driver_sees_is_caught_first(
    job, cluster, corpus, tiny_model, out, option
):
    cluster.add_node(num_cpus=1, num_gpus=1)
    out.mkdir()
    folder = {"input": corpus, "output": out, "model": tiny_model}[option]
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with pytest.raises(UsageError, match=rf"cannot see \S*(the )?{option} .* Put it on S3"):
            job(executor="ray", address=cluster.address, **{option: f"/proc/self/fd/{descriptor}"})
    finally:
        os.close(descriptor)
    assert not shard_bytes(out)
