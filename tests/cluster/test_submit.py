"""A real `ray job submit` to a cluster on loopback, whose nodes declare GPUs and use their CPUs."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import pytest
from ray.autoscaler.v2.sdk import get_cluster_status

from pipeline.output.receipt import RECEIPTS, Receipt
from pipeline.storage import Storage
from tests.support.cluster import ray_cluster
from tests.support.commands import free_ports, wait_until
from tests.support.corpus import sample_members, tar_bytes
from tests.support.proxy import proxy_to
from tests.support.s3 import upload

SHARDS, SAMPLES, TOKENS = 10, 2, 16


class Gate:
    """Holds reads of input shards, so that a run lasts just as long as the test needs."""

    def __init__(self):
        self.seen, self._passes = set(), lambda path: False
        self._changed = threading.Condition()

    def __call__(self, request):
        if request.reads(".tar") and "/corpus/" in request.path:
            with self._changed:
                self.seen.add(request.path)
                self._changed.wait_for(lambda: self._passes(request.path))

    def open(self, passes=lambda path: True):
        with self._changed:
            self._passes = passes
            self._changed.notify_all()


class Client:
    """An operator's shell, in a copy of the repository that has a job file."""

    def __init__(self, folder, cluster, port):
        self.folder, self.url = folder, f"http://127.0.0.1:{port}"
        self.env = {**os.environ, "HOME": cluster.home}
        self.log = folder.parent / "submit.log"

    @contextlib.contextmanager
    def submit(self, *flags):
        ray = Path(sys.executable).with_name("ray")
        command = [ray, "job", "submit", "--address", self.url, "--working-dir", ".", "--"]
        command += ["python", "jobs/tokenize_corpus.py", "job.yaml", *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=self.env, stdout=log, stderr=log
            )
        try:
            yield self.process
        finally:
            self.process.kill()
            self.process.wait()
            print(self.log.read_text())  # pytest shows it if the test fails

    def wait_until(self, condition):
        """Fails if the job ends first."""
        wait_until(lambda: time.sleep(0.5) or condition() or self.process.poll() is not None)
        assert self.process.poll() is None


def get(port, path, token=None):
    headers = {"Authorization": f"Bearer {token or os.environ['RAY_AUTH_TOKEN']}"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers)
    with urllib.request.urlopen(request) as reply:
        return reply.read().decode()


def add_shards(s3, numbers):
    for number in numbers:
        members = {**sample_members(number, SAMPLES), "bad.jpg": b"no image"}
        Storage().put(f"{s3}/corpus/{number:05d}.tar", tar_bytes(members))


def receipts(s3):
    files = Storage().list(f"{s3}/tokens/{RECEIPTS}").values()
    return {r.shard: r for r in (Receipt.parse(Storage().read(file.url)) for file in files)}


def metrics(port):
    ours = re.findall(r"(?m)^(ray_shardtok_\w+)\{.*\} (\S+)$", get(port, "/metrics"))
    return {name: float(value) for name, value in ours}


def add_gpu_node(cluster):
    # On one machine, nodes would unpack the job's working directory over one another's.
    return cluster.add_node(num_cpus=1, num_gpus=1, runtime_env_dir_name=uuid.uuid4().hex)


def asks_for_gpus(cluster, beyond):
    """Whether Ray's autoscaler would add a node: for a waiting actor, or for a size in all."""
    demands = get_cluster_status(cluster.address).resource_demands
    waiting, in_all = (
        sum(each.bundle.get("GPU", 0) * each.count for one in kind for each in one.bundles_by_count)
        for kind in (demands.ray_task_actor_demand, demands.cluster_constraint_demand)
    )
    return waiting or in_all > beyond


def test_jobs_grow_with_the_cluster_and_do_only_new_shards(
    root, tmp_path, tiny_model, s3, s3_endpoint, monkeypatch
):
    checkout = tmp_path / "checkout"
    for name in ("pipeline", "jobs"):
        shutil.copytree(root / name, checkout / name)
    with open(checkout / "pipeline/__init__.py", "a") as file:
        file.write('__version__ = "as submitted"\n')
    (checkout / "job.yaml").write_text(
        f"input: {s3}/corpus\noutput: {s3}/tokens\nmodel: {upload(tiny_model, f'{s3}/model')}\n"
        "view: square:64\nworkers: 1:3\n"
    )
    add_shards(s3, range(SHARDS))
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    dashboard, exporter, agent = free_ports(3)
    head = {
        "num_cpus": 0,
        "include_dashboard": True,
        "dashboard_host": "127.0.0.1",
        "dashboard_port": dashboard,
        "dashboard_agent_listen_port": agent,
        "metrics_export_port": exporter,
        # As `ray up` has it. Only that version shows a job's requests in the cluster's status.
        "_system_config": {"enable_autoscaler_v2": True, "metrics_report_interval_ms": 1000},
    }
    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(proxy_to(s3_endpoint))
        proxy.rule = gate = Gate()
        stack.callback(gate.open)
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        cluster = stack.enter_context(ray_cluster(**head))
        # Without this file, Ray would hand the job the address of any cluster on the machine.
        assert Path(cluster.home, "ray/ray_current_cluster").read_text() == cluster.address
        client = Client(checkout, cluster, dashboard)
        nodes = [add_gpu_node(cluster) for _ in range(2)]

        with pytest.raises(urllib.error.HTTPError, match="403"):
            get(dashboard, "/api/jobs/", "another token")

        with client.submit() as job:
            # A worker has two shards in flight. Ray Data asks for nodes once it knows a rate.
            client.wait_until(lambda: len(gate.seen) >= 4)
            trial, last = sorted(gate.seen)[:2]
            gate.open(lambda path: path == trial)
            client.wait_until(lambda: asks_for_gpus(cluster, beyond=2))
            nodes.append(add_gpu_node(cluster))
            client.wait_until(lambda: len(gate.seen) >= 7)
            gate.open(lambda path: path != last)
            done = SHARDS - 1
            expected = {
                "ray_shardtok_images_total": done * SAMPLES,
                "ray_shardtok_tokens_total": done * SAMPLES * TOKENS,
                "ray_shardtok_skipped_samples_total": done,
                "ray_shardtok_retries_total": 0,
            }
            client.wait_until(lambda: expected.items() <= metrics(exporter).items())
            assert 0 <= metrics(exporter)["ray_shardtok_device_busy"] <= 1
            gate.open()
            assert job.wait() == 0
        first = receipts(s3)
        assert len(first) == SHARDS
        assert {receipt.node for receipt in first.values()} == {node.node_id for node in nodes}
        assert {receipt.settings["shardtok"] for receipt in first.values()} == {"as submitted"}

        # By the next run the idle nodes are gone, and the job must ask for a GPU and wait.
        for node in nodes:
            cluster.remove_node(node)
        add_shards(s3, [SHARDS])
        Storage().put(f"{s3}/corpus/broken.tar", b"<html>")
        with client.submit() as job:
            client.wait_until(lambda: "Waiting for nodes" in client.log.read_text())
            client.wait_until(lambda: asks_for_gpus(cluster, beyond=0))
            late = add_gpu_node(cluster)
            assert job.wait() == 1
        assert "not_a_tar" in client.log.read_text()
        assert "exit code 1" in client.log.read_text()
        second = receipts(s3)
        assert second.pop(f"{SHARDS:05d}.tar").node == late.node_id
        assert second == first

    # The permissions in docs/cluster.md allow no more than this.
    bucket = s3.removeprefix("s3:/")
    for request in proxy.requests:
        path, _, query = request.path.removeprefix(bucket).partition("?")
        reads = path.startswith(("/corpus", "/model", "/tokens")) or "list-type=2" in query
        assert path.startswith("/tokens/") or (reads and request.method in ("GET", "HEAD")), request
