from pipeline.errors import UsageError
from pipeline.execution.tracker import Failure, Heartbeat, Tracker
from pipeline.shards.naming import Shard
from pipeline.storage import Entry


def tracker(count=2, retries=1, live=("node",), failed_before=()):
    shards = [Shard(f"{n}.tar", f"{n}.tar", Entry("", 0, "")) for n in range(count)]
    return Tracker(shards, failed_before, retries, lambda: live)


def die_until_settled(subject, node, most=20):
    """Whether each attempt was isolated."""
    attempts = []
    while len(attempts) < most and (assignment := subject.assign(0)):
        attempts.append(assignment[1])
        subject.begin(0, f"worker {len(attempts)}", node)
    return attempts


def fail(subject, index, reason="bad"):
    if subject.assign(index):
        subject.begin(index, "worker", "node")
        subject.finish(index, "worker", Failure(reason, "it is bad", final=True))


def test_only_deaths_in_isolated_attempts_count():
    subject = tracker(retries=1)
    assert die_until_settled(subject, "node") == [False, True, True]
    assert [fault.reason for _, fault in subject.poll().outcomes] == ["crashed_worker"]


def test_lost_nodes_use_up_no_retries():
    assert die_until_settled(tracker(retries=0), "gone") == [False] * 20


def test_a_worker_that_was_given_up_may_not_commit():
    subject = tracker()
    for worker in ("old", "new"):
        subject.assign(0)
        subject.begin(0, worker, "gone")
    subject.finish(0, "old", Failure("late", "", final=True))
    assert (subject.may_commit(0, "old"), subject.may_commit(0, "new")) == (False, True)
    assert not subject.poll().outcomes


def test_a_large_pool_needs_more_failures_before_it_stops():
    subject = tracker(count=200)
    for index in range(100, 130):
        subject.begin(index, "busy", "node")
    for index in range(59):
        fail(subject, index)
    assert subject.poll().stop is None
    fail(subject, 59)
    assert "60 shards in a row" in str(subject.poll().stop)


def test_shards_that_failed_before_or_fail_differently_stop_nothing():
    subject = tracker(count=40, failed_before={f"{n}.tar" for n in range(20)})
    for index in range(34):
        fail(subject, index, f"reason {index % 2}")
    assert subject.poll().stop is None


def test_a_mistake_in_the_job_stops_the_run_but_one_bad_node_does_not():
    at_first, later = tracker(), tracker()
    later.report("healthy", Heartbeat({}, 0))
    for subject in (at_first, later):
        for _ in range(5):
            subject.started("actor", UsageError("the hub did not answer"))
    assert isinstance(at_first.poll().stop, UsageError)
    assert later.poll().stop is None
