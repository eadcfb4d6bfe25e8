"""A run from its lease to its summary."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from pipeline.errors import LeaseError, ShardtokError, StorageError, UsageError
from pipeline.execution.apply import apply_plan, recover
from pipeline.execution.cluster.connection import connected
from pipeline.execution.compatibility import refuse_foreign_tables
from pipeline.execution.copies import recognise_copies
from pipeline.execution.inline import run_inline
from pipeline.execution.listings import refuse_early, take_listings, warn_of_surprises
from pipeline.execution.plan import WHY_AGAIN, Plan, make_plan
from pipeline.execution.progress import Meter
from pipeline.execution.recorder import RunRecorder
from pipeline.execution.signals import interruptible, raise_if_interrupted
from pipeline.execution.task import Hooks, RunContext, Task
from pipeline.execution.tracker import Update
from pipeline.output.attachments import attached
from pipeline.output.lease import Lease, hold_lease
from pipeline.output.records import as_mapping
from pipeline.output.runs import Progress
from pipeline.output.summary import Summary
from pipeline.output.writer import OutputWriter
from pipeline.shards.discover import Inputs
from pipeline.wording import counted, some

log = logging.getLogger(__name__)

SECONDS_AFTER_A_SIGNAL = 4.0

OnProgress = Callable[[Progress], None]
OnWait = Callable[[str], None]


def execute(
    task: Task, on_progress: OnProgress | None = None, on_wait: OnWait = lambda what: None
) -> Summary:
    """`on_wait` hears what the run waits for, until the first call of `on_progress`."""
    started_at = time.time()
    # Ray is shut down after the lease is released, so a hang there cannot cost the indexes.
    with interruptible(), ExitStack() as ray:
        on_wait("the output's lease")
        refuse_early(task)
        with hold_lease(task.output) as lease:
            plan, recorder = _prepare(task, lease, started_at, on_wait)
            try:
                stop = None
                if plan.todo:
                    updates = _run_workers(task, plan, lease, ray, on_wait)
                    stop = _follow(updates, Meter(plan.todo), lease, recorder, on_progress)
                summary = recorder.finish(stop)
                if summary.shards["processed"] and not stop:
                    summary = task.hooks.conclude(summary, recorder.state)
            except KeyboardInterrupt:
                _finish_quickly(recorder)
                raise
    if isinstance(stop, UsageError) and not summary.shards["processed"]:
        raise stop
    trash = {"trashed": 0 if task.manifest.is_derived else len(plan.pruned)}
    return replace(summary, this_run={**summary.this_run, **trash, "restored": len(plan.moves)})


def _prepare(
    task: Task, lease: Lease, started_at: float, on_wait: OnWait
) -> tuple[Plan, RunRecorder]:
    writer = OutputWriter(task.output, lease.check)
    try:
        on_wait("the listing of the output")
        task.hooks.before_planning(writer)
        listings = take_listings(task)
        on_wait("the checksums of copied shards")
        if recover(listings, writer):
            listings = take_listings(task, listings.state.returned)
        plan = make_plan(recognise_copies(listings, task.input_storage, writer), task.options)
        refuse_foreign_tables(plan.state, [*plan.why, *plan.moves])
        if plan.todo:
            plan = replace(plan, state=plan.state.in_format(task.manifest.format))
        on_wait("the plan to be saved")
        state = apply_plan(plan, writer, task.trash_days)
        warn_of_surprises(task, state)
        return plan, RunRecorder(plan, state, task.options, lease, started_at)
    except StorageError as error:
        raise UsageError(f"bad output: {error}") from None


def _run_workers(
    task: Task, plan: Plan, lease: Lease, ray: ExitStack, on_wait: OnWait
) -> Generator[Update]:
    log.info("%s to do for %s.", counted(len(plan.todo), "shard"), task.output)
    for why, words in WHY_AGAIN.items():
        if names := sorted(name for name in plan.why if plan.why[name] == why):
            log.info("Doing %s again, as %s: %s.", counted(len(names), "shard"), words, some(names))
    task = task.hooks.for_shards(task, plan.state, plan.todo)
    # Workers hear of their shards one by one, and need not hold the whole list.
    task = replace(task, inputs=Inputs((), task.inputs.root), hooks=Hooks())
    context = RunContext(task, plan.state.manifest.fingerprint, lease.number, lease.run)
    if task.options.executor == "inline":
        on_wait("the worker to load")
        yield from run_inline(context, plan)
        return
    on_wait("the cluster")
    is_own = ray.enter_context(connected(task.options))
    # Only now, because Ray reads some of its settings when it is imported.
    from pipeline.execution.cluster.pool import run_pool

    with ExitStack() as files:
        if task.attachments and not is_own:
            on_wait("the upload of the lists")
            files.enter_context(attached(task.attachments, OutputWriter(task.output, lease.check)))
        yield from run_pool(context, plan, is_own)


def _follow(
    updates: Generator[Update],
    meter: Meter,
    lease: Lease,
    recorder: RunRecorder,
    on_progress: OnProgress | None,
) -> ShardtokError | None:
    """Returns what stopped the run early, if anything did."""
    try:
        with closing(updates):
            for update in updates:
                raise_if_interrupted()
                progress = meter.measure(update)
                lease.progress = as_mapping(progress)
                recorder.add(update)
                if on_progress:
                    on_progress(progress)
                if stop := lease.lost or update.stop:
                    raise stop
    except LeaseError:
        raise
    except ShardtokError as error:
        raise_if_interrupted()
        return error
    except MemoryError as error:
        return ShardtokError(str(error) or "out of memory")
    return None


def _finish_quickly(recorder: RunRecorder) -> None:
    """Storage may be slow or down, and the next run can rebuild all this from the receipts."""

    def finish() -> None:
        with suppress(ShardtokError):
            for from_memory in (True, False):
                recorder.finish(KeyboardInterrupt("a signal ended it"), from_memory)

    thread = threading.Thread(target=finish, daemon=True)
    thread.start()
    thread.join(SECONDS_AFTER_A_SIGNAL)
    recorder.seal()
