"""Who may work, by the workers' probes and the output's."""

import pytest

from pipeline.errors import UsageError
from pipeline.execution import roster
from pipeline.execution.roster import PoolSize
from pipeline.output.probe import Probe, StoredProbe
from tests.support.pool import Pool


def ids(changed=0, tolerance=0.05, name="image 1", **settings):
    return Probe(name, [-1] * changed + list(range(changed, 100)), True, tolerance, settings)


def stored(*workers):
    return StoredProbe("recipe", ids(torch="2.14"), workers)


def test_a_first_worker_that_is_the_bad_one_is_outvoted_before_it_takes_a_shard():
    pool = Pool(size=PoolSize(3, 3)).start("bad", probe=ids(50))
    assert pool.attempt("bad") == "wait"
    pool.start("a", probe=ids())
    assert (pool.attempt("bad"), pool.attempt("a"), pool.poll().workers) == ("wait", "wait", 0)
    pool.start("b", probe=ids(2))
    assert (pool.attempt("bad"), pool.attempt("a")) == ("wait", "0.tar")
    assert "50% of the ids differ" in pool.poll().retired["bad"]
    assert pool.probes == [StoredProbe("recipe", ids(), ["a", "b"])]


def test_a_majority_does_not_wait_for_the_rest():
    assert Pool(size=PoolSize(3, 3)).start("a", "b", probe=ids()).attempt("a") == "0.tar"


@pytest.mark.parametrize("appears", [False, True])
def test_a_worker_that_never_arrives_or_never_loads_is_not_waited_for(appears):
    pool = Pool(size=PoolSize(2, 2)).start("a", probe=ids())
    if appears:
        pool.appear("hung")
    assert pool.attempt("a") == "wait"
    pool.wait(roster.LOADING_SECONDS if appears else roster.ARRIVAL_SECONDS)
    assert pool.attempt("a") == "0.tar"


def test_two_workers_that_disagree_stop_the_run_and_store_nothing():
    pool = Pool(size=PoolSize(2, 2)).start("a", probe=ids()).start("b", probe=ids(50))
    assert "no majority" in str(pool.poll().stop)
    assert (pool.attempt("a"), pool.probes) == (None, [])


def test_an_upgrade_that_changes_ids_is_refused_with_its_cause_and_the_way_on():
    pool = Pool(size=PoolSize(2, 2), stored=stored("x", "y"))
    stop = pool.start("a", "b", probe=ids(40, torch="2.15")).poll().stop
    assert isinstance(stop, UsageError)
    assert "torch 2.15 against 2.14" in str(stop)
    assert "delete its _meta/probe.json" in str(stop)


def test_the_coarser_precision_decides_what_rounding_explains():
    pool = Pool(stored=stored("x", "y")).start("bf16", probe=ids(12, tolerance=0.25))
    assert list(pool.start("fp32", probe=ids(12)).poll().retired) == ["fp32"]


def test_a_probe_of_one_worker_is_doubted_when_two_others_agree_against_it():
    pool = Pool(stored=stored("first")).start("first", probe=ids())
    assert pool.start("a", probe=ids(50)).poll().stop is None
    assert "only first gave" in str(pool.start("b", probe=ids(50)).poll().stop)
    assert pool.attempt("first") is None


def test_a_probe_that_a_second_worker_confirmed_is_not_doubted():
    pool = Pool(stored=stored("first")).start("second", probe=ids())
    update = pool.start("a", "b", probe=ids(50)).poll()
    assert (update.stop, list(update.retired)) == (None, ["a", "b"])
    assert pool.probes[-1].workers == ["first", "second"]


def test_a_worker_without_a_probe_works_and_does_not_vote():
    pool = Pool(size=PoolSize(2, 2)).start("a", probe=ids()).start("without")
    assert (pool.attempt("without"), pool.attempt("a")) == ("0.tar", "1.tar")


def test_a_probe_of_another_image_is_replaced():
    pool = Pool(stored=stored("x", "y")).start("a", probe=ids(90, name="image 2"))
    assert (pool.attempt("a"), pool.poll().probe.probe.name) == ("0.tar", "image 2")


def test_latents_agree_by_their_distance():
    def latents(*values):
        return Probe("image 1", values, False, 0.02)

    assert latents(3, -4, 0).agrees_with(latents(3.01, -4.02, 0.03))
    assert latents(0, 0).agrees_with(latents(0, 0))
    for other in (latents(3, -4, 1), latents(3, -4), latents(3, -4, float("nan"))):
        assert not latents(3, -4, 0).agrees_with(other)
