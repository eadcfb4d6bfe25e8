import pytest

from pipeline.execution.cluster.placement import Cluster, Node, Placement, place
from pipeline.job.execution import Execution


def cluster(*nodes, own=False, can_add_gpus=False):
    return Cluster([Node(str(n), *node) for n, node in enumerate(nodes)], own, can_add_gpus)


@pytest.mark.parametrize(
    ("options", "nodes", "expected"),
    [
        ({}, cluster((2, 0), own=True), (1, 1, 0, 2)),
        ({"workers": 2}, cluster((2, 0), own=True), (2, 2, 0, 1)),
        ({"workers": 3}, cluster((2, 0), own=True), (3, 3, 0, 0.5)),
        ({"workers": "1:2"}, cluster((2, 0), own=True), (1, 2, 0, 1)),
        ({}, cluster((96, 8), own=True), (8, 8, 1, 0)),
        ({"gpus_per_worker": 0.5}, cluster((96, 8), own=True), (16, 16, 0.5, 0)),
        ({"gpus_per_worker": 0}, cluster((96, 8), own=True), (1, 1, 0, 96)),
        ({}, cluster((0, 0), (16, 1), (48, 4)), (5, 50, 1, 0)),
        ({"workers": 99}, cluster((0, 0), (16, 1)), (50, 50, 1, 0)),
        ({"workers": 4}, cluster((16, 0), (6, 0)), (4, 4, 0, 5)),
    ],
)
def test_the_pool_follows_from_options_and_nodes(options, nodes, expected):
    assert place(Execution(**options), True, 50, nodes) == Placement(*expected)


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"workers": "1:8"}, cluster((8, 0))),
        ({"workers": "0:8"}, cluster((8, 0))),
        ({"workers": 4}, cluster((8, 0), can_add_gpus=True)),
        ({}, cluster((8, 0), can_add_gpus=True)),
        ({}, cluster((0, 0))),
    ],
)
def test_a_cluster_that_may_get_gpus_is_asked_for_them(options, nodes):
    placement = place(Execution(**options), True, 50, nodes)
    assert (placement.gpus, placement.room_in(nodes)) == (1, 0)
    assert placement.least >= 1


def test_work_without_a_model_takes_a_core_each_and_no_gpu():
    assert place(Execution(), False, 50, cluster((8, 2), own=True)) == Placement(8, 8, 0, 1)


def test_a_gpu_worker_gets_its_share_of_its_own_node():
    placement = Placement(5, 50, 1, 0)
    assert [placement.cores_on(Node("", *node)) for node in ((16, 1), (48, 4), (1, 4))] == [
        16,
        12,
        1,
    ]


@pytest.mark.parametrize(("gpus", "size"), [(0, 2), (5, 5), (20, 8)])
def test_a_pool_starts_on_the_gpus_that_are_there(gpus, size):
    assert Placement(2, 8, 1, 0).first_size(cluster((96, gpus))) == size


@pytest.mark.parametrize(
    ("share", "workers"), [(0.4, 16), (0.25, 32), (0.3, 24), (0.1, 80), (0.6, 8)]
)
def test_a_fraction_of_a_gpu_never_spans_two(share, workers):
    placement = place(Execution(gpus_per_worker=share), True, 100, cluster((96, 8), own=True))
    assert (placement.least, placement.most) == (workers, workers)
