"""What the driver costs with very many shards, and what a run with nothing to do asks for."""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks.flow.workload import in_new_process, peak_megabytes, write_corpus
from benchmarks.timing import Spread, print_table
from pipeline.output.layout import Output
from pipeline.output.manifest import read_manifest
from pipeline.output.receipt import Receipt, output_version, receipt_key, receipt_path
from pipeline.output.records import to_json
from pipeline.output.runs import Progress
from pipeline.storage import Storage
from tests.support import s3
from tests.support.proxy import proxy_to
from tests.support.standin import simulate


class _Begun(Exception):
    pass


def by_shard_count(folder: Path, model: Path, _rounds: int) -> None:
    """On a local disk, once each. The finished output is made up of copies of one real shard."""
    rows = []
    for count in (10_000, 100_000):
        corpus, output = write_corpus(folder / f"in{count}", [1], (64, 64)), folder / f"out{count}"
        simulate(input=corpus, output=output, model=model, executor="inline")
        _multiply(corpus, output, count)
        first = in_new_process(_until_first_shard, corpus, folder / f"new{count}", model)
        in_new_process(_idle, corpus, output, model)  # This one writes the ledger.
        seconds, megabytes, _ = in_new_process(_idle, corpus, output, model)
        rows.append([f"{count:,}", *(f"{x:.1f}" for x in first[:2]), f"{first[2]:.0f}"])
        rows[-1] += [f"{seconds:.1f}", f"{megabytes:.0f}"]
    headings = ["shards", "planned, s", "first shard done, s", "driver, MB"]
    print_table([*headings, "idle rerun, s", "driver, MB"], rows)


def first_shard(folder: Path, model: Path, rounds: int) -> None:
    """Seconds from the call until the first shard is done, on a local disk and a Ray of its own."""
    counts = 40, 40_000
    for count in counts:
        corpus = write_corpus(folder / f"in{count}", [1], (64, 64))
        for number in range(1, count):
            (corpus / f"{number:06d}x.tar").hardlink_to(corpus / "00000.tar")

    def wait(count: int, number: int) -> float:
        output = folder / f"out{count}-{number}"
        return in_new_process(_until_first_shard, folder / f"in{count}", output, model)[1]

    waits = [[wait(count, number) for count in counts] for number in range(rounds)]
    few, many = (Spread(column) for column in zip(*waits, strict=True))
    print_table(
        [*(f"of {count:,} shards, s" for count in counts), "ratio"],
        [[f"{few:.1f}", f"{many:.1f}", f"{many / few:.2f}"]],
    )


def idle_requests(folder: Path, model: Path, _rounds: int) -> None:
    """A rerun with nothing to do, from S3 to S3."""
    rows = []
    with s3.s3_server() as endpoint, mock.patch.dict(os.environ, s3.environment(endpoint)):
        for count in (10, 300):
            bucket = s3.new_bucket(endpoint)
            corpus = s3.upload(
                write_corpus(folder / f"{count}", [1] * count, (64, 64)), bucket + "/in"
            )
            simulate(input=corpus, output=bucket + "/out", model=model, executor="inline")
            with proxy_to(endpoint) as proxy:
                os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
                *_, loaded = in_new_process(_idle, corpus, bucket + "/out", model)
                os.environ["AWS_ENDPOINT_URL"] = endpoint
            rows.append([count, len(proxy.requests), ", ".join(loaded) or "neither"])
    print_table(["shards", "requests", "torch or Ray loaded"], rows)


def _multiply(corpus: Path, output: Path, count: int) -> None:
    receipt = Receipt(**json.loads(next(output.glob("_meta/receipts/*")).read_text()))
    fingerprint = read_manifest(Output.at(str(output))).fingerprint
    for number in range(1, count):
        name = f"{number:06d}x.tar"
        for place in (corpus, output):
            (place / name).symlink_to("00000.tar")
        version = output_version({name: Storage().stat(str(output / name))})  # type: ignore[dict-item]
        path = receipt_path(name, receipt_key(fingerprint, receipt.input_version, version))
        copy = replace(receipt, shard=name, source=name, output_version=version)
        (output / path).write_bytes(to_json(copy))


def _until_first_shard(corpus: Path, output: Path, model: Path) -> tuple[float, float, float]:
    start, begun = time.time(), []

    def watch(progress: Progress) -> None:
        if progress.shards_done:
            begun.append(time.time())
            raise _Begun

    with suppress(_Begun):
        simulate(on_progress=watch, input=corpus, output=output, model=model)
    # The run's record is the last thing to be written before Ray starts.
    planned = next(output.glob("_meta/runs/*")).stat().st_mtime
    return planned - start, begun[0] - start, peak_megabytes()


def _idle(corpus: Path | str, output: Path | str, model: Path) -> tuple[float, float, list[str]]:
    start = time.perf_counter()
    if simulate(input=corpus, output=output, model=model).shards["processed"]:
        raise SystemExit("the rerun had work to do")
    loaded: list[str] = [name for name in ("torch", "ray") if name in sys.modules]
    return time.perf_counter() - start, peak_megabytes(), loaded
