"""Later changes to a corpus: their speed against plain reading, and their memory at large sizes."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import tarfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pipeline
from benchmarks.flow.workload import in_new_process, write_corpus
from benchmarks.timing import print_table, rates_side_by_side
from pipeline.filters.candidate import Candidate
from pipeline.filters.duplicates import Duplicates
from pipeline.filters.join import Join
from pipeline.filters.lists import EntryList
from pipeline.filters.user_files import UserFile
from pipeline.output.layout import Output
from tests.support.standin import simulate

SHARDS, SAMPLES = 4, 2000
MILLION = 1_000_000


def against_reading(folder: Path, model: Path, rounds: int) -> None:
    """8,000 JPEGs of 1024×768 under bucket:512, inline on a local disk, against `tarfile`."""
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    corpus = write_corpus(folder / "in", [SAMPLES] * SHARDS, (1024, 768))
    tokens, scratch, keep = folder / "tokens", folder / "scratch", folder / "keep.txt"
    keys = itertools.product(range(SHARDS), range(0, SAMPLES, 100))
    keep.write_text("".join(f"{shard:05d}{index:05d}\n" for shard, index in keys))
    job = {"input": corpus, "model": model, "view": "bucket:512", "executor": "inline"}
    simulate(output=tokens, **job)
    select = partial(pipeline.select, tokens, to=scratch, executor="inline")

    def anew(command: Callable[..., Any], **options: Any) -> int:
        shutil.rmtree(scratch, ignore_errors=True)
        assert command(**options).exit_status == 0
        return SHARDS * SAMPLES

    run = partial(anew, simulate, output=scratch, **job)
    groups: list[dict[str, Callable[[], float]]] = [
        {
            "reading the inputs": partial(_read, corpus),
            "run --reuse": partial(run, reuse=tokens),
            "run --keep, with 1% listed": partial(run, keep=keep),
        },
        {
            "reading the tokens": partial(_read, tokens),
            "select --where": partial(anew, select, where="len(txt) > 3"),
            "select --holdout": partial(anew, select, holdout=0.01, split="train"),
        },
    ]
    rows = []
    for group in groups:
        rates = rates_side_by_side(group, rounds)
        plain = next(iter(rates.values()))
        rows += [[name, f"{rate:.0f}", f"{rate / plain:.2f}"] for name, rate in rates.items()]
    print_table(["", "samples a second", "against reading"], rows)


def _read(folder: Path) -> int:
    for path in folder.glob("*.tar"):
        with tarfile.open(path) as tar:
            for member in tar:
                tar.extractfile(member).read()  # type: ignore[union-attr]
    return SHARDS * SAMPLES


def large_lists(folder: Path, model: Path, rounds: int) -> None:
    """Each once, in a new process. Mapped files do not count, as the system can evict them."""
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    cases = {
        "duplicates among 10 million samples": _duplicates,
        "a join with 10 million captions": _join,
        "a list of 100 million entries": _list,
    }
    rows = [[name, *in_new_process(_watch, case, folder)] for name, case in cases.items()]
    print_table(["", "peak anonymous memory, MB", "seconds"], rows)


def _watch(case: Callable[[Path], Callable[[], None]], folder: Path) -> list[str]:
    work, peak = case(folder), 0

    def sample() -> None:
        nonlocal peak
        while True:
            status = Path("/proc/self/status").read_text()
            peak = max(peak, int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))
            time.sleep(0.05)

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    work()
    return [f"{peak * 1.024e-3:.0f}", f"{time.perf_counter() - start:.0f}"]


def _duplicates(folder: Path) -> Callable[[], None]:
    """Every tenth sample is one bit away from the one before it."""
    shards = [f"{number:04d}.tar" for number in range(1000)]

    def samples() -> Any:
        for number, shard in enumerate(shards):
            hashes = np.random.default_rng(number).integers(1, 2**64, 10_000, np.uint64)
            hashes[9::10] = hashes[8::10] ^ 1
            for position, phash in enumerate(hashes.tolist()):
                yield shard, position, (phash.to_bytes(16), phash)

    def work() -> None:
        found = Duplicates.find(shards, samples(), Output.at(str(folder)))
        assert set(found.positions(shards[-1])) >= set(range(9, 10_000, 10))

    return work


def _join(folder: Path) -> Callable[[], None]:
    with open(path := folder / "captions.csv", "w") as file:
        file.write("key,txt\n")
        file.writelines(f"{n:09d},{'a long caption ' * 8}{n}\n" for n in range(10 * MILLION))

    def work() -> None:
        output = Output.at(str(folder))
        join = Join.open(UserFile.find("--join", str(path), output), "key", output)
        assert all(join.apply(_sample(n)) for n in range(0, 10 * MILLION, 100))

    return work


def _list(folder: Path) -> Callable[[], None]:
    with open(path := folder / "keys.txt", "w") as file:
        file.writelines(f"{n:09d}\n" for n in range(100 * MILLION))

    def work() -> None:
        output = Output.at(str(folder))
        entries = EntryList.open(UserFile.find("--keep", str(path), output), "key", output)
        assert all(entries.find(_sample(n)) for n in range(0, 100 * MILLION, 1000))

    return work


def _sample(number: int) -> Candidate:
    return Candidate("a.tar", f"{number:09d}", {}, lambda name: ())
