"""How many workers to ask for, and what each of them needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.job.execution import Execution
from pipeline.wording import counted


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node]
    is_own: bool
    """Started by this run, so no node will ever join."""
    can_add_gpus: bool = False
    """Its autoscaler knows a kind of node with a GPU."""

    @property
    def cpus(self) -> float:
        return sum(node.cpus for node in self.nodes)

    @property
    def gpus(self) -> float:
        return sum(node.gpus for node in self.nodes)

    def __str__(self) -> str:
        what = (
            "this machine" if self.is_own else f"the cluster of {counted(len(self.nodes), 'node')}"
        )
        most = max(self.nodes, key=lambda node: (node.gpus, node.cpus))
        largest = f", at most {_amounts(most.gpus, most.cpus)} on one" if self.nodes[1:] else ""
        return f"{what} has {_amounts(self.gpus, self.cpus)}{largest}"


@dataclass(frozen=True)
class Placement:
    least: int
    most: int
    gpus: float
    cpus: float
    """Zero for a GPU worker that takes its GPU's share of whatever node it lands on."""

    def room_on(self, node: Node) -> int:
        rooms = [math.floor(node.cpus / self.cpus + 1e-6)] if self.cpus else []
        if self.gpus:
            # A worker's fraction must lie on one GPU, so what is left over on each is of no use.
            rooms.append(math.floor(node.gpus) * math.floor(1 / self.gpus + 1e-6))
        return min(rooms)

    def room_in(self, cluster: Cluster) -> int:
        return sum(map(self.room_on, cluster.nodes))

    def first_size(self, cluster: Cluster) -> int:
        """Ray Data grows a pool only once a shard is done, while idle GPUs would wait."""
        return min(self.most, max(self.least, self.room_in(cluster)))

    def cores_on(self, node: Node) -> int:
        share = self.cpus or node.cpus / max(1, min(self.room_on(node), self.most))
        return max(1, int(share))

    def needs(self) -> str:
        return _amounts(self.gpus, self.cpus)

    def shortage(self, cluster: Cluster) -> str:
        way_out = "Pass --gpus-per-worker 0 to use CPUs" if self.gpus > cluster.gpus else ""
        return (
            f"The job asks for {counted(self.least, 'worker')}, each with "
            f"{self.needs()}, but {cluster}. "
            f"{way_out or 'See --workers and --cpus-per-worker'}."
        )


def place(options: Execution, wants_gpu: bool, shards: int, cluster: Cluster) -> Placement:
    gpus = options.gpus_per_worker
    if gpus is None or not wants_gpu:
        gpus = 1 if wants_gpu and _expects_gpus(options, cluster) else 0
    if options.pool_size:
        least, most = options.pool_size
    elif gpus:
        least = max(1, Placement(1, 1, gpus, options.cpus_per_worker or 0).room_in(cluster))
        most = least if cluster.is_own else shards
    else:
        # Work that is made for a GPU uses every core by itself. Other work is one thread.
        least = most = (
            1 if wants_gpu else max(1, int(cluster.cpus / (options.cpus_per_worker or 1)))
        )
    # The cores follow from the pool as asked for, so that a rerun has the same threads.
    cpus = options.cpus_per_worker or (0 if gpus else _divide_cores(cluster, most))
    return Placement(min(least, shards), min(most, shards), gpus, cpus)


def _expects_gpus(options: Execution, cluster: Cluster) -> bool:
    """A cluster without GPUs may get some. Its head must not do the work meanwhile."""
    if cluster.gpus or cluster.is_own:
        return cluster.gpus > 0
    grows = options.pool_size is not None and options.pool_size[0] < options.pool_size[1]
    return cluster.can_add_gpus or grows or not cluster.cpus


def _divide_cores(cluster: Cluster, workers: int) -> float:
    """The most cores for each at which all the workers fit."""
    for cores in range(int(max(node.cpus for node in cluster.nodes)), 0, -1):
        if sum(node.cpus // cores for node in cluster.nodes) >= workers:
            return cores
    # More workers than cores share them, unless they are so many that nodes must be to come.
    if not cluster.is_own and workers > 4 * cluster.cpus:
        return 1
    return max(0.001, math.floor(1000 / math.ceil(workers / cluster.cpus)) / 1000)


def _amounts(gpus: float, cpus: float) -> str:
    gpu, cpu = (f"{n:g} {unit}{'s' * (n != 1)}" for n, unit in ((gpus, "GPU"), (cpus, "CPU")))
    return f"{gpu} and {cpu}" if cpus else gpu
