"""A run from its lease to its summary."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from pipeline.errors import LeaseError, ShardtokError, StorageError, UsageError
from pipeline.execution.books import Books
from pipeline.execution.cluster.connection import connected
from pipeline.execution.inline import run_inline
from pipeline.execution.planning import Plan
from pipeline.execution.progress import Meter, Progress
from pipeline.execution.readying import ready_output, refuse_early
from pipeline.execution.signals import interruptible, raise_if_interrupted
from pipeline.execution.summary import Summary
from pipeline.execution.task import Orders, Task
from pipeline.execution.tracker import News
from pipeline.output.lease import Lease, hold_lease
from pipeline.output.records import as_mapping
from pipeline.shards.discover import Inputs
from pipeline.wording import counted

log = logging.getLogger(__name__)

HURRIED_CLOSE_SECONDS = 4.0


def execute(task: Task, on_progress: Callable[[Progress], None] | None = None) -> Summary:
    started_at = time.time()
    # Ray outlives the lease, so that nothing in its end can cost the indexes or the release.
    with interruptible(), ExitStack() as ray:
        refuse_early(task)
        with hold_lease(task.output) as lease:
            try:
                plan = ready_output(task, lease.check)
                books = Books(task, plan, lease, started_at)
            except StorageError as error:
                raise UsageError(f"bad output: {error}") from None
            try:
                stop = None
                if plan.todo:
                    stream = _start(task, plan, lease, ray)
                    stop = _follow(stream, plan, lease, books, on_progress)
                summary = books.close(stop)
            except KeyboardInterrupt:
                _close_in_a_hurry(books)
                raise
    if isinstance(stop, UsageError) and not summary.shards["processed"]:
        raise stop
    return summary


def _follow(
    stream: Generator[News],
    plan: Plan,
    lease: Lease,
    books: Books,
    on_progress: Callable[[Progress], None] | None,
) -> ShardtokError | None:
    """Returns what stopped the run early, if anything did."""
    meter = Meter(plan.todo)
    try:
        with closing(stream):
            for news in stream:
                raise_if_interrupted()
                progress = meter.update(news)
                lease.progress = as_mapping(progress)
                books.enter(news)
                if on_progress:
                    on_progress(progress)
                if stop := lease.lost or news.stop:
                    raise stop
    except LeaseError:
        raise
    except ShardtokError as error:
        raise_if_interrupted()
        return error
    except MemoryError as error:
        return ShardtokError(str(error) or "out of memory")
    return None


def _start(task: Task, plan: Plan, lease: Lease, ray: ExitStack) -> Generator[News]:
    log.info("%s to do for %s.", counted(len(plan.todo), "shard"), task.output)
    # Workers hear of their shards one by one, and need not hold the whole list.
    brief = replace(task, inputs=Inputs((), task.inputs.root))
    orders = Orders(brief, plan.survey.dataset.fingerprint, lease.number, lease.run)
    failed_before = {name for name, why in plan.why.items() if why == "failed"}
    if task.options.executor == "inline":
        yield from run_inline(orders, plan.todo, failed_before)
        return
    is_own = ray.enter_context(connected(task.options))
    # Only now, because Ray reads some of its settings when it is imported.
    from pipeline.execution.cluster.pool import run_pool

    yield from run_pool(orders, plan.todo, failed_before, is_own)


def _close_in_a_hurry(books: Books) -> None:
    """Storage may be slow or away, and the receipts already say all that matters."""

    def close() -> None:
        with suppress(ShardtokError):
            for from_memory in (True, False):
                books.close(KeyboardInterrupt("a signal ended it"), from_memory)

    thread = threading.Thread(target=close, daemon=True)
    thread.start()
    thread.join(HURRIED_CLOSE_SECONDS)
    books.shut()
