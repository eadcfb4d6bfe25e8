"""Applies a plan to its output, under the lease, before any worker starts."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace

from pipeline.execution.plan import Plan
from pipeline.output.ledger import Pending
from pipeline.output.state import OutputState
from pipeline.output.writer import OutputWriter
from pipeline.wording import some

log = logging.getLogger(__name__)


def apply_plan(plan: Plan, writer: OutputWriter) -> OutputState:
    """Records the pending shards, and removes all that is redone, pruned or left over."""
    pending = plan.state.ledger.pending
    # Pending until their files are gone, so that after a kill these are still known to be ours.
    leaving = {name: Pending(source, "missing") for name, source in plan.pruned.items()}
    state = _with_pending(plan.state, {**pending, **leaving})
    state = writer.withdraw(state, {*plan.withdrawn, *leaving})
    if leaving:
        log.info("Shards removed because their input is gone: %s.", some(sorted(leaving)))
        state = _with_pending(state, {n: p for n, p in pending.items() if n not in leaving})
        writer.publish(state)
    return state


def _with_pending(state: OutputState, pending: Mapping[str, Pending]) -> OutputState:
    return replace(state, ledger=replace(state.ledger, pending=pending))
