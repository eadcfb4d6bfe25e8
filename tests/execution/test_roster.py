"""A worker that fails where others succeed is retired. No other is."""

import random

import pytest

from pipeline.errors import ShardtokError, UsageError
from pipeline.execution import roster
from pipeline.execution.roster import PoolSize
from pipeline.execution.updates import Assignment, Failure
from tests.support.pool import BROKEN, DONE, Pool


@pytest.mark.parametrize("retries", [0, 3])
def test_a_worker_that_fails_before_any_other_has_loaded_costs_no_shard(retries):
    pool = Pool(retries=retries, size=PoolSize(2, 2)).start("bad")
    tried = [pool.attempt("bad", BROKEN) for _ in range(5)]
    assert tried == ["0.tar", "1.tar", "2.tar", "wait", "wait"]
    pool.start("good")
    assert [pool.attempt("good") for _ in range(3)] == tried[:3]
    assert "uncorrectable ECC error" in pool.wait(10 * roster.RETRY_SECONDS).retired["bad"]
    assert sum(line.startswith("The worker bad is retired: ") for line in pool.lines) == 1
    assert (pool.appear("bad"), pool.attempt("bad"), pool.failed) == (False, "wait", {})


def test_a_retry_goes_to_another_node_before_another_gpu_of_the_same():
    pool = Pool(shards=1).start("a/0", "a/1", "b/0")
    pool.attempt("a/0", BROKEN)
    assert [pool.attempt(name) for name in pool.ids] == ["wait", "wait", "0.tar"]


def test_shards_that_fail_everywhere_retire_nobody():
    pool = Pool(shards=6, retries=1).start("a", "b")
    for _ in range(12):
        pool.attempt("a", BROKEN), pool.attempt("b", BROKEN)
    assert len(pool.failed) == 6
    assert not pool.poll().retired


def test_a_success_clears_a_workers_strikes():
    pool = Pool(shards=40).start("a", "b")
    for _ in range(5):
        for _ in range(roster.STRIKES - 1):
            pool.attempt("a", BROKEN), pool.attempt("b")
        pool.attempt("a")
    assert not pool.poll().retired


def test_lack_of_memory_that_isolation_cures_blames_no_worker():
    pool = Pool().start("a", "b")
    for _ in range(2 * roster.STRIKES):
        assert pool.attempt("a", Failure("out_of_memory", "no memory")) == pool.attempt("b")
    assert not pool.poll().retired


def test_a_worker_that_was_cut_off_from_storage_comes_back():
    pool = Pool().start("a", "b")
    for _ in range(roster.STRIKES):
        pool.attempt("a", Failure("storage_error", "timed out")), pool.attempt("b")
    assert list(pool.poll().retired) == ["a"]
    assert not pool.wait(roster.RETRY_SECONDS).retired
    assert pool.attempt("a") == "3.tar"


def test_a_worker_that_cannot_start_stops_nothing_while_another_loads():
    pool = Pool(size=PoolSize(2, 2))
    pool.appear("good")
    while pool.appear("bad"):
        pool.tracker.start_failed(pool.ids["bad"], ShardtokError("no CUDA device"))
    assert pool.wait(roster.ARRIVAL_SECONDS + 1).stop is None
    pool.tracker.start_failed(pool.ids["good"], UsageError("the weights differ"))
    assert pool.poll().stop is not None


def test_a_mistake_in_the_job_stops_the_run_but_one_bad_node_does_not():
    size = PoolSize(1, 8, can_grow=True)
    at_first, later = Pool(size=size), Pool(size=size).start("healthy")
    for pool in (at_first, later):
        pool.appear("a")
        pool.tracker.start_failed(pool.ids["a"], UsageError("the hub did not answer"))
    assert isinstance(at_first.poll().stop, UsageError)
    assert later.poll().stop is None


def test_a_pool_that_can_grow_waits_a_while_for_a_better_node():
    pool = Pool(size=PoolSize(1, 8, can_grow=True))
    while pool.appear("bad"):
        pass
    assert pool.poll().stop is None
    pool.wait(roster.RETRY_SECONDS - 1)
    assert pool.poll().stop is None
    for name in ("worse", "worst"):
        while pool.appear(name):
            pass
    assert "ended while it loaded" in str(pool.poll().stop)


@pytest.mark.parametrize("seed", range(60))
def test_any_pool_with_a_sound_worker_finishes_every_sound_shard(seed):
    """Rows go to workers as Ray Data sends them. Sound workers are slow, and some are killed."""
    chance = random.Random(seed)
    names = [f"{chance.choice('abc')}/{n}" for n in range(chance.randint(2, 6))]
    bad, fault = chance.choice(names), chance.choice(["raises", "dies", "not_finite"])
    broken_shard, size = f"{chance.randrange(60)}.tar", PoolSize(len(names), len(names))
    pool = Pool(shards=60, retries=chance.choice([0, 3]), size=size).start(*names)
    slots, made, finished = {name: {} for name in names}, 0, []
    for _ in range(20_000):
        if pool.poll().finished:
            break
        name = chance.choice([*names, bad, bad])
        rows = slots[name]
        if len(rows) < 2 and made < pool.tracker.rows_wanted(4):
            rows[made], made = None, made + 1
        if not rows:
            continue
        row = chance.choice(list(rows))
        # An isolated attempt's death counts against its shard, as it should.
        killed = chance.random() < 0.02 and not any(
            isinstance(each, Assignment) and each.isolated for each in rows.values()
        )
        if not isinstance(assignment := rows[row], Assignment):
            rows[row] = pool.take(name, row)[1]
            if rows[row] is None:
                del rows[row]
        elif fault == "dies" if name == bad else killed:
            slots[name] = dict.fromkeys(rows)
            pool.start(name)
        elif name == bad or chance.random() < 0.3:
            outcome = BROKEN if name == bad or assignment.shard.name == broken_shard else DONE
            if name == bad and fault == "not_finite":
                outcome = Failure("not_finite", "NaN", final=True)
            if outcome is DONE and pool.tracker.may_commit(row, pool.ids[name]):
                finished.append(assignment.shard.name)
            pool.tracker.finish(row, pool.ids[name], outcome)
            rows[row] = None
    update = pool.poll()
    assert (update.finished, update.stop, list(update.retired)) == (True, None, [bad])
    assert list(pool.failed) == [broken_shard]
    assert len(finished) == len(set(finished)) == 59
