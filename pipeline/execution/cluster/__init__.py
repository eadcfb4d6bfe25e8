"""The executor on Ray Data. Nothing else imports Ray."""

from __future__ import annotations

from collections.abc import Collection, Generator, Sequence

from pipeline.execution.cluster.connection import connected
from pipeline.execution.task import Orders
from pipeline.execution.tracker import News
from pipeline.shards.naming import Shard


def run_on_ray(
    orders: Orders, shards: Sequence[Shard], failed_before: Collection[str]
) -> Generator[News]:
    with connected(orders.task.options) as is_own:
        # Only now, because Ray reads some of its settings when it is imported.
        from pipeline.execution.cluster.pool import run_pool

        yield from run_pool(orders, shards, failed_before, is_own)
