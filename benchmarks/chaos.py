"""Applies random faults to real runs, reruns until done, and compares bytes with a clean run.

The command, a tiny real model, a Ray cluster of three nodes and an S3 server all run on loopback.
The seed fixes the corpus and the faults. Where in the work each one lands is up to the machine.
"""

from __future__ import annotations

import argparse
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

if not __package__:  # Run as a script, this folder would hide the package `pipeline`.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.fault_injection import FAULTS, FaultInjector
from benchmarks.flow.workload import in_new_process, make_model
from benchmarks.timing import print_table
from pipeline.execution.loopback import stay_on_loopback
from tests.support import s3
from tests.support.cluster import ray_cluster
from tests.support.commands import shardtok
from tests.support.corpus import shard_bytes
from tests.support.proxy import proxy_to


def compare(injector: FaultInjector, folder: Path) -> dict[str, int]:
    clean_run = shardtok(*injector.arguments(folder / "clean"), "--executor", "inline", "--json")
    status = shardtok("status", injector.output, "--json").json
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
        + shardtok("verify", injector.output).returncode,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, action="append", required=True, help="Repeatable.")
    parser.add_argument("--faults", type=int, default=15, help="For each seed.")
    arguments = parser.parse_args()
    stay_on_loopback()
    applied: Counter[str] = Counter()
    results = {}
    with (
        tempfile.TemporaryDirectory(prefix="shardtok-chaos-") as scratch,
        s3.s3_server() as endpoint,
        mock.patch.dict(os.environ, s3.environment(endpoint)),
    ):
        model = in_new_process(make_model, Path(scratch, "model"))
        for seed in arguments.seed:
            chance, folder = random.Random(seed), Path(scratch, str(seed))
            names = chance.choices(list(FAULTS), k=arguments.faults)
            with (
                proxy_to(endpoint) as proxy,
                ray_cluster(num_cpus=0) as cluster,
                FaultInjector(
                    chance, folder, s3.new_bucket(endpoint), model, cluster, proxy
                ) as injector,
            ):
                for name in names:
                    injector.wait_for_work()
                    print(f"seed {seed}: {name}", file=sys.stderr, flush=True)
                    FAULTS[name](injector)
                    applied[name] += 1
                injector.finish()
            results[seed] = {
                "faults": len(names),
                "runs": injector.runs,
                **compare(injector, folder),
            }
    print_table(["fault", "times"], applied.most_common())
    headings = list(next(iter(results.values())))
    print_table(["seed", *headings], [[seed, *row.values()] for seed, row in results.items()])
    sys.exit(any(row[name] for row in results.values() for name in headings[3:]))


if __name__ == "__main__":
    main()
