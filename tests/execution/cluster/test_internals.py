"""The installed Ray has each private name that we use, and we get by without any of them."""

import logging
import pkgutil
from types import SimpleNamespace

import pytest

from pipeline.execution.cluster import internals

REPLACED = {
    internals.PRINT_EVENT: internals.muted_events,
    internals.SET_SIGTERM_HANDLER: internals.no_sigterm_handler,
    internals.UV_HOOK_IS_ON: internals.no_uv_upload,
}


@pytest.fixture
def fall_backs(monkeypatch):
    """The lines that say that a private name was not there."""
    lines, logger = [], logging.Logger("internals")
    logger.handle = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(internals, "log", logger)
    return lines


def remove(monkeypatch, name):
    module, _, attribute = name.partition(":")
    monkeypatch.delattr(pkgutil.resolve_name(module), attribute)


@pytest.mark.parametrize("name", REPLACED)
def test_a_replaced_name_is_put_back_and_may_be_absent(name, monkeypatch, fall_backs):
    original = pkgutil.resolve_name(name)
    with REPLACED[name]():
        assert pkgutil.resolve_name(name) is not original
    assert (pkgutil.resolve_name(name), fall_backs) == (original, [])
    remove(monkeypatch, name)
    with REPLACED[name]():
        assert len(fall_backs) == 1


def test_a_whole_run_finds_every_name(job, ray_address, fall_backs, monkeypatch):
    handles = []
    start = internals.ExecutorHandle.__init__
    monkeypatch.setattr(
        internals.ExecutorHandle,
        "__init__",
        lambda *given: handles.append(given[0]) or start(*given),
    )
    assert job(executor="ray", address=ray_address).exit_status == 0
    assert fall_backs == []
    (executor,) = handles[0]._executors
    limits = {each.data_context.max_consecutive_actor_init_deaths for each in executor._topology}
    assert limits == {-1}


def test_the_other_names_may_be_absent(monkeypatch, fall_backs):
    remove(monkeypatch, internals.SECRET_CACHE)
    remove(monkeypatch, internals.CLUSTER_STATE)
    internals.forget_cluster_secret()
    assert internals.autoscaler_has_gpus() is False
    internals.start_at_zero(object())
    internals.let_tasks_run_ahead(object(), 100)
    internals.ExecutorHandle(object()).shut_down()
    dataset = SimpleNamespace(_create_executor=object)
    handle = internals.ExecutorHandle(dataset)
    dataset._create_executor()
    handle.tolerate_failed_starts()
    handle.shut_down()
    assert len(fall_backs) == 6
