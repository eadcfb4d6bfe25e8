"""A run from its lease to its summary."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace

from pipeline.errors import LeaseError, ShardtokError, StorageError, UsageError
from pipeline.execution.books import Books
from pipeline.execution.inline import run_inline
from pipeline.execution.planning import Plan
from pipeline.execution.progress import Meter, Progress
from pipeline.execution.readying import ready_output, refuse_early
from pipeline.execution.signals import interruptible
from pipeline.execution.summary import Summary
from pipeline.execution.task import Orders, Task
from pipeline.execution.tracker import News
from pipeline.output.lease import Lease, hold_lease
from pipeline.output.records import as_mapping
from pipeline.shards.discover import Inputs

log = logging.getLogger(__name__)

HURRIED_CLOSE_SECONDS = 4.0


def execute(task: Task, on_progress: Callable[[Progress], None] | None = None) -> Summary:
    started_at = time.time()
    with interruptible():
        refuse_early(task)
        with hold_lease(task.output) as lease:
            try:
                plan = ready_output(task, lease.check)
                books = Books(task, plan, lease, started_at)
            except StorageError as error:
                raise UsageError(f"bad output: {error}") from None
            try:
                stop = _work(task, plan, lease, books, on_progress) if plan.todo else None
                summary = books.close(stop)
            except KeyboardInterrupt:
                _close_in_a_hurry(books)
                raise
    if isinstance(stop, UsageError) and not summary.shards["processed"]:
        raise stop
    return summary


def _work(
    task: Task,
    plan: Plan,
    lease: Lease,
    books: Books,
    on_progress: Callable[[Progress], None] | None,
) -> ShardtokError | None:
    """Returns what stopped the run early, if anything did."""
    log.info("%s shards to do for %s.", f"{len(plan.todo):,}", task.output)
    meter = Meter(plan.todo)
    try:
        with closing(_start(task, plan, lease)) as stream:
            for news in stream:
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
        return error
    except MemoryError as error:
        return ShardtokError(str(error) or "out of memory")
    return None


def _start(task: Task, plan: Plan, lease: Lease) -> Generator[News]:
    # Workers hear of their shards one by one, and need not hold the whole list.
    brief = replace(task, inputs=Inputs((), task.inputs.root))
    orders = Orders(brief, plan.survey.dataset.fingerprint, lease.number, lease.run)
    failed_before = {name for name, why in plan.why.items() if why == "failed"}
    if task.options.executor == "inline":
        return run_inline(orders, plan.todo, failed_before)
    from pipeline.execution.cluster import run_on_ray

    return run_on_ray(orders, plan.todo, failed_before)


def _close_in_a_hurry(books: Books) -> None:
    """Storage may be slow or away, and the receipts already say all that matters."""

    def close() -> None:
        with suppress(ShardtokError):
            books.close(KeyboardInterrupt("a signal ended it"))

    thread = threading.Thread(target=close, daemon=True)
    thread.start()
    thread.join(HURRIED_CLOSE_SECONDS)
    books.shut()
