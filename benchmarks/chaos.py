"""Applies random faults to real runs, reruns until done, and compares bytes with a clean run.

The command, a Ray cluster of three nodes and an S3 server all run on loopback. The encoder is
simulated, unless --real-model is given. The seed fixes the corpus and the faults. Where in the work
each one lands is up to the machine.
"""

from __future__ import annotations

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

if not __package__:  # Run as a script, this folder would hide the package `pipeline`.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.chaos_device import REAL_MODEL, spoilable_device
from benchmarks.fault_injection import BACKLOG, FAULTS, SIGNALS, FaultInjector
from benchmarks.flow.workload import in_new_process, make_model
from benchmarks.operator_slips import SLIPS, make_slip, run
from benchmarks.timing import print_table
from pipeline.execution.loopback import stay_on_loopback
from tests.support import s3
from tests.support.cluster import ray_cluster
from tests.support.commands import shardtok_here
from tests.support.corpus import shard_bytes
from tests.support.proxy import proxy_to

KINDS = [*FAULTS, *SIGNALS, *SLIPS]


def draw_faults(chance: random.Random, kinds: list[str], count: int) -> list[str]:
    """In rounds that have each kind once.

    Starting a run takes longest, so a round's slips come together, after its last signal.
    """
    names: list[str] = []
    while len(names) < count:
        drawn = chance.sample(kinds, min(len(kinds), count - len(names)))
        last_signal = [name for name in drawn if name in SIGNALS][-1:]
        names += sorted(drawn, key=lambda name: (name in SLIPS, name in last_signal))
    return names


def apply_faults(injector: FaultInjector, names: list[str], seed: int) -> None:
    started_at, is_finished = time.monotonic(), False
    for name in names:
        if name not in SLIPS:
            injector.wait_for_work()
        elif not is_finished:
            injector.end_run()
            injector.add_inputs(BACKLOG - injector.shards)
            run(injector)
        print(f"seed {seed}, {time.monotonic() - started_at:.0f} s: {name}", file=sys.stderr)
        if is_finished := name in SLIPS:
            make_slip(injector, SLIPS[name])
        else:
            (FAULTS | SIGNALS)[name](injector)
    injector.finish()


def compare(injector: FaultInjector, folder: Path) -> dict[str, int]:
    with spoilable_device():
        arguments = injector.arguments(folder / "clean")
        clean_run = shardtok_here(*arguments, "--executor", "inline", "--json")
    status = shardtok_here("status", injector.output, "--json").json
    clean = shard_bytes(folder / "clean")
    result = shard_bytes(s3.download(injector.output, folder / "result"))
    indexes = ((folder / name / "index.json").read_bytes() for name in ("clean", "result"))
    return {
        "shards": len(clean),
        "lost": len(clean.keys() - result.keys()),
        "surplus": len(result.keys() - clean.keys()),
        "changed": sum(result[name] != clean[name] for name in clean.keys() & result.keys()),
        "samples unaccounted": abs(injector.samples - sum(status["samples"].values())),
        "other faults": (status["samples"] != clean_run.json["samples"])
        + (len(set(indexes)) != 1)
        + shardtok_here("verify", injector.output).returncode,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, action="append", required=True, help="Repeatable.")
    parser.add_argument("--faults", type=int, default=50, help="For each seed.")
    parser.add_argument("--kind", choices=KINDS, action="append", help="Only these. Repeatable.")
    parser.add_argument("--real-model", action="store_true", help="A tiny one, in PyTorch.")
    arguments = parser.parse_args()
    stay_on_loopback()
    applied: Counter[str] = Counter()
    results = {}
    real = {REAL_MODEL: "1"} if arguments.real_model else {}
    with (
        tempfile.TemporaryDirectory(prefix="shardtok-chaos-") as scratch,
        s3.s3_server() as endpoint,
        mock.patch.dict(os.environ, s3.environment(endpoint) | real),
    ):
        generated = in_new_process(make_model, Path(scratch, "model"))
        for seed in arguments.seed:
            chance, folder = random.Random(seed), Path(scratch, str(seed))
            names = draw_faults(chance, arguments.kind or KINDS, arguments.faults)
            model, bucket = shutil.copytree(generated, folder / "model"), s3.new_bucket(endpoint)
            corpus = f"{bucket}/in" + "/deeper" * names.count("wider --input-root")
            with (
                proxy_to(endpoint) as proxy,
                ray_cluster(num_cpus=0) as cluster,
                FaultInjector(
                    chance, folder, corpus, f"{bucket}/out", model, cluster, proxy
                ) as injector,
            ):
                apply_faults(injector, names, seed)
            applied.update(names)
            results[seed] = {
                "faults": len(names),
                "runs": injector.runs,
                "workers retired": injector.retirements,
                **compare(injector, folder),
            }
    print_table(["fault", "times"], applied.most_common())
    headings = list(next(iter(results.values())))
    print_table(["seed", *headings], [[seed, *row.values()] for seed, row in results.items()])
    harms = headings[headings.index("lost") :]
    sys.exit(any(row[name] for row in results.values() for name in harms))


if __name__ == "__main__":
    main()
