"""Ray Data gets the shards in the plan's order, and only shortly before they are needed."""

import json
from types import SimpleNamespace

import ray

from pipeline.execution.cluster import dataset
from pipeline.execution.tracker import SHARDS_AT_ONCE
from tests.support.corpus import image_bytes, write_tar
from tests.support.pool import Pool


def test_shards_start_largest_first_on_a_cluster_with_no_core_to_spare(
    job, ray_address, tmp_path, out, monkeypatch
):
    monkeypatch.setattr(dataset, "LEAST_ROWS_AHEAD", 1)
    ranks = [(7 * number) % 16 for number in range(16)]
    for number, rank in enumerate(ranks):
        members = {"a.jpg": image_bytes(), "a.bin": bytes(10_240 * (16 - rank))}
        write_tar(tmp_path / f"in/{number}.tar", members)
    waits = []
    summary = job(
        input=tmp_path / "in",
        executor="ray",
        address=ray_address,
        cpus_per_worker=2,
        on_progress=lambda progress: waits.append(progress.waiting_for),
    )
    assert summary.shards["processed"] == 16
    assert (waits[0], waits[-1]) == ("a worker's process to start", "")
    receipts = [json.loads(path.read_text()) for path in out.glob("_meta/receipts/*")]
    receipts.sort(key=lambda receipt: receipt["finished_at"] - receipt["seconds"]["wall"])
    started = [ranks[int(receipt["shard"].removesuffix(".tar"))] for receipt in receipts]
    # A shard may be overtaken while it waits in its worker, but none starts before its turn.
    assert all(rank < place + SHARDS_AT_ONCE for place, rank in enumerate(started)), started


def test_rows_are_made_no_further_ahead_than_asked(monkeypatch):
    pool, made, polls = Pool(shards=12).start("a"), [], []

    def rows_wanted(ahead):
        polls.append(len(made))
        for _ in range(3 if made else 0):
            pool.attempt("a")
        return pool.tracker.rows_wanted(ahead)

    monkeypatch.setattr(ray, "get", lambda value: value)
    monkeypatch.setattr(dataset, "POLL_SECONDS", 0)
    tracker = SimpleNamespace(rows_wanted=SimpleNamespace(remote=rows_wanted))
    (task,) = dataset.RowNumbers(tracker, ahead=4).get_read_tasks(1)
    for block in task():
        made.append(block["number"].to_pylist())
    assert made == [[number] for number in range(12)]
    assert polls == [0, 4, 7, 10, 12]
