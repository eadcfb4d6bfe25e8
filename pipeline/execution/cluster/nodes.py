"""What Ray knows of its nodes, and whether they see the job's local paths."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping, Sequence

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.errors import UsageError
from pipeline.execution.cluster import internals
from pipeline.execution.cluster.placement import Cluster, Node
from pipeline.execution.task import RunContext
from pipeline.output.runs import run_path
from pipeline.shards.naming import Shard
from pipeline.storage import is_local

VISIBLE_WITHIN_SECONDS = 5.0
"""A network disk may take a moment to show a new file."""
ANSWER_SECONDS = 60.0

Paths = Mapping[str, tuple[str, str]]
"""By flag: the path as the user knows it, and a file whose presence proves that it is seen."""


def live_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0))
        for node in ray.nodes()
        if node["Alive"]
    ]


def live_node_ids() -> set[str]:
    return {node.id for node in live_nodes()}


def look_at_cluster(is_own: bool) -> Cluster:
    return Cluster(live_nodes(), is_own, internals.autoscaler_has_gpus())


def on_node(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def on_this_node() -> NodeAffinitySchedulingStrategy:
    return on_node(ray.get_runtime_context().get_node_id())


def local_paths(context: RunContext, shards: Sequence[Shard]) -> Paths:
    task = context.task
    paths = {flag: (path, _a_file_in(path)) for flag, path in task.paths.items()}
    files = (shard.file.url for shard in shards if is_local(shard.file.url))
    if example := next(filter(os.path.exists, files), None):
        paths["the input"] = task.inputs.root, example
    if is_local(task.output.url):
        if internals.is_in_job_folder(task.output.url):
            raise UsageError(
                f"the output {task.output} lies in the job's working directory, which Ray removes "
                "when the job ends. Put it on S3, or on a disk that every node mounts."
            )
        paths["the output"] = task.output.url, task.output.path(run_path(context.run))
    return paths


def _a_file_in(folder: str) -> str:
    """The folder alone proves nothing, as it may be a mount point with nothing on it."""
    files = (os.path.join(top, name) for top, _, names in os.walk(folder) for name in names)
    return next(filter(os.path.exists, files), folder)


def check_paths(paths: Paths) -> None:
    deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
    for what, (path, proof) in paths.items():
        while not os.path.exists(proof):
            if time.monotonic() > deadline:
                raise UsageError(
                    f"a worker's node ({socket.gethostname()}) cannot see {what} {path}, which the "
                    "driver sees. Put it on S3, or on a disk that every node mounts at that path."
                )
            time.sleep(0.5)


def check_paths_on(nodes: Sequence[Node], paths: Paths) -> None:
    """A node that is slow, or joins later, checks for itself when its worker starts."""
    check = ray.remote(num_cpus=0, max_retries=0)(check_paths)
    calls = [check.options(scheduling_strategy=on_node(node.id)).remote(paths) for node in nodes]
    for call in ray.wait(calls, num_returns=len(calls), timeout=ANSWER_SECONDS)[0]:
        try:
            ray.get(call)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), UsageError):
                raise cause from None
