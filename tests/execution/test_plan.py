"""A plan follows from listings alone. None of these paths exists."""

import copy

import pytest

from pipeline.errors import UsageError
from pipeline.execution.listings import Listings
from pipeline.execution.plan import make_plan
from pipeline.job.execution import Execution
from pipeline.output.layout import Output
from pipeline.output.ledger import Ledger, LedgerEntry, Pending
from pipeline.output.manifest import Manifest
from pipeline.output.state import OutputState
from pipeline.shards.naming import Shard, name_of
from pipeline.storage import BROKEN_LINK, Entry


def listings(inputs=None, done=(), pending=None, uploaded=(), version="v1", recipe=None, **more):
    """`inputs` maps sources to sizes. A finished shard's input had 10 bytes."""
    entries = {name: LedgerEntry("key", name, 10, "v1", 1, "", {}, {}, 0, "") for name in done}
    waiting = {name: Pending(name, why) for name, why in (pending or {}).items()}
    files = {name: {name: Entry(name, 1, "")} for name in (*done, *uploaded)}
    manifest = Manifest.new("tokens", "/in", recipe or {})
    state = OutputState(Output("/out", None), manifest, Ledger(entries, waiting), files)
    shards = [Shard(name_of(s), s, Entry(s, size, version)) for s, size in (inputs or {}).items()]
    return Listings(state, {shard.name: shard for shard in shards}, **more)


def plan_of(given, **options):
    before = copy.deepcopy(given)
    plan = make_plan(given, Execution(**options))
    assert given == before
    return plan


def test_large_shards_go_first_and_earlier_failures_last():
    sizes = {"small.tar": 1, "failed.tar": 99, "large.tar": 50, "same.tar": 10, "grown.tar": 11}
    plan = plan_of(listings(sizes, ["same.tar", "grown.tar"], {"failed.tar": "failed"}))
    assert [(shard.name, plan.why[shard.name]) for shard in plan.todo] == [
        ("large.tar", "new"),
        ("grown.tar", "changed"),
        ("small.tar", "new"),
        ("failed.tar", "failed"),
    ]
    assert (plan.withdrawn, plan.failed_before) == (set(), {"failed.tar"})
    assert [shard.replaces for shard in plan.todo] == [None, "key", None, None]


def test_a_changed_shard_beyond_the_limit_keeps_its_output():
    plan = plan_of(listings({"a.tar": 11, "b.tar": 11}, ["a.tar", "b.tar"]), limit=1)
    assert (list(plan.why), set(plan.state.ledger.pending)) == (["b.tar"], {"a.tar", "b.tar"})


def test_a_new_version_of_the_old_size_is_redone_only_if_its_checksum_differs():
    touched = listings({"a.tar": 10}, ["a.tar"], version="v2")
    assert (list(touched.unsure_inputs()), plan_of(touched).todo) == (["a.tar"], [])
    rewritten = listings({"a.tar": 10}, ["a.tar"], version="v2", rewritten={"a.tar"})
    assert plan_of(rewritten).why == {"a.tar": "changed"}


def test_an_input_behind_a_broken_link_is_left_alone():
    away = listings({"a.tar": 0}, ["a.tar"], version=BROKEN_LINK)
    plan = plan_of(away, prune=True)
    assert (away.unsure_inputs(), plan.todo, plan.withdrawn, plan.pruned) == ({}, [], set(), {})


@pytest.mark.parametrize(
    ("prune", "searched", "pruned"),
    [(False, None, []), (True, None, ["v/a.tar", "w/a.tar"]), (True, "w", ["w/a.tar"])],
)
def test_only_prune_removes_what_is_gone_and_only_where_it_searched(prune, searched, pruned):
    gone = {"v/a.tar", "w/a.tar"}
    plan = plan_of(listings(done=[*gone, "w/b.tar"], gone=gone, searched=searched), prune=prune)
    assert (sorted(plan.pruned), plan.state.ledger.input_gone) == (pruned, gone)


@pytest.mark.parametrize(
    ("recipe", "withdrawn"), [({}, set()), ({"source_recipe": "x"}, {"half.tar"})]
)
def test_only_a_derived_output_deletes_an_upload_without_a_receipt(recipe, withdrawn):
    pending = {"half.tar": "new", "lost.tar": "damaged"}
    plan = plan_of(listings(pending=pending, uploaded=[*pending, "theirs.tar"], recipe=recipe))
    assert (plan.withdrawn, plan.state.foreign) == (withdrawn, {"theirs.tar"})


def test_a_gap_in_a_range_fails_unless_it_is_done_or_excluded():
    missing = {"done.tar", "gap.tar", "skip.tar"}
    plan = plan_of(listings(done=["done.tar"], missing=missing, gone=missing), exclude="skip*")
    assert plan.absent == ["gap.tar"]
    assert plan.state.ledger.pending["gap.tar"].reason == "missing_shard"


def test_another_input_takes_a_name_only_once_the_old_one_is_gone():
    with pytest.raises(UsageError, match="would both be written"):
        plan_of(listings({"a.tar.gz": 10}, ["a.tar"]))
    assert plan_of(listings({"a.tar.gz": 10}, ["a.tar"], gone={"a.tar"})).why == {
        "a.tar": "changed"
    }
