import logging

from pipeline.errors import RefusedError
from pipeline.execution.roster import GONE_SECONDS
from pipeline.execution.tracker import DEAD_SECONDS
from pipeline.execution.updates import Failure, Heartbeat
from tests.support.pool import BROKEN, Pool


def die_until_settled(pool, most=20):
    """Whether each attempt was isolated."""
    attempts = []
    while len(attempts) < most and (assignment := pool.start("a").take("a", row=0)[1]):
        attempts.append(assignment.isolated)
    return attempts


def final(reason="bad"):
    return Failure(reason, "it is bad", final=True)


def test_only_deaths_in_isolated_attempts_count():
    pool = Pool(shards=1, retries=1)
    assert die_until_settled(pool) == [False, True, True]
    assert pool.failed == {"0.tar": "crashed_worker"}


def test_lost_nodes_use_up_no_retries():
    pool = Pool(retries=0)
    pool.lost.add("a")
    assert die_until_settled(pool) == [False] * 20


def test_a_worker_that_was_given_up_may_not_commit():
    pool, processes = Pool(), []
    pool.lost.add("a")
    for _ in range(2):
        pool.start("a").take("a", row=0)
        processes.append(pool.ids["a"])
    pool.tracker.finish(0, processes[0], final("late"))
    assert [pool.tracker.may_commit(0, each) for each in processes] == [False, True]
    assert not pool.failed


def test_the_shards_of_a_worker_that_ray_cannot_restart_go_to_the_others():
    pool = Pool(shards=2).start("lost", "mute", "well")
    pool.take("lost"), pool.take("mute")
    pool.lost.add("lost")
    assert pool.tracker.rows_wanted(256) == 2
    pool.wait(GONE_SECONDS, silent={"lost", "mute"})
    assert pool.tracker.rows_wanted(256) > 2
    assert [pool.attempt("well"), pool.attempt("well")] == ["0.tar", None]
    pool.wait(DEAD_SECONDS, silent={"lost", "mute"})
    assert pool.attempt("well") == "1.tar"
    assert pool.poll().finished
    assert pool.tracker.rows_wanted(256) is None


def test_a_large_pool_needs_more_failures_before_it_stops():
    pool = Pool(shards=200).start("a")
    for _ in range(30):
        pool.take("a")
    for _ in range(59):
        pool.attempt("a", final())
    assert pool.poll().stop is None
    pool.attempt("a", final())
    assert "60 shards in a row" in str(pool.poll().stop)


def test_shards_that_failed_before_or_fail_differently_stop_nothing():
    pool = Pool(shards=40, failed_before={f"{n}.tar" for n in range(20)}).start("a")
    for number in range(34):
        pool.attempt("a", final(f"reason {number % 2}"))
    assert pool.poll().stop is None
    assert len(pool.failed) == 34


def test_a_damaged_shard_is_read_once_but_a_denied_one_gets_a_second_opinion():
    pool = Pool(shards=2).start("a", "b")
    pool.attempt("a", final("truncated_shard"))
    pool.attempt("a", final("access_denied"))
    assert pool.failed == {"0.tar": "truncated_shard"}
    assert [pool.attempt("a"), pool.attempt("b", final("access_denied"))] == ["wait", "1.tar"]
    assert pool.failed["1.tar"] == "access_denied"


def test_a_full_disk_stops_the_run_only_if_it_is_not_one_workers_own():
    full = Failure("write_refused", "full", final=True, stop=RefusedError("the disk is full"))
    pool = Pool().start("a", "b")
    pool.attempt("a", full), pool.attempt("b"), pool.attempt("a", full)
    assert pool.poll().stop is None
    pool.attempt("b", full)
    assert pool.poll().stop is full.stop
    assert not pool.failed


def test_every_retry_is_logged_but_a_line_of_all_workers_only_once():
    pool = Pool(shards=1).start("a")
    for _ in range(3):
        pool.attempt("a", BROKEN)
    for identity in pool.start("b").ids.values():
        pool.tracker.report(identity, Heartbeat(logs=[(logging.INFO, "Loaded.")]))
    pool.poll()
    assert pool.lines == [
        *(f"Trying 0.tar again, after attempt {n} on a: {BROKEN.detail}." for n in (1, 2, 3)),
        "Loaded.",
    ]


def work(pool, seconds, **rates):
    """Heartbeats of workers at these samples and tokens a second."""
    for second in range(1, seconds + 1):
        for name, (samples, tokens) in rates.items():
            totals = {"seconds:active": 1, "written": samples, "tokens": tokens}
            totals = {key: second * amount for key, amount in totals.items()}
            pool.tracker.report(pool.ids[name], Heartbeat(totals))
        update = pool.poll()
    return update


def test_a_slow_worker_is_named_once_and_one_with_other_data_is_not():
    rates = {
        **dict.fromkeys("abc", (100, 25_600)),
        "slow": (20, 5_120),
        "large_images": (10, 25_000),
        "mostly_filtered": (500, 1_000),
        "compiling": (0, 0),
    }
    pool = Pool().start(*rates)
    assert list(work(pool, 60, **rates).slow) == ["slow"]
    (line,) = pool.lines
    assert line.startswith("The worker slow is slow: it does 5,120.0 tokens a second")
