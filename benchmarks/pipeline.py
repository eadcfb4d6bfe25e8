"""The job around the model: does the device wait, does it scale, and what does it hold in memory?

Except in `stock` and `parquet`, the device is simulated: a stand-in holds a lock and sleeps for
each token.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

if not __package__:  # Run as a script, this file would hide the package `pipeline`.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.flow import busy, memory, parquet, planning, reuse, sizing, stock
from benchmarks.flow.workload import in_new_process, make_model
from pipeline.execution.loopback import stay_on_loopback

MEASURES: dict[str, Callable[..., None]] = {
    "busy": busy.across_shards,
    "scaling": busy.over_nodes,
    "stock": stock.compare,
    "parquet": parquet.compare,
    "memory": memory.by_shard_size,
    "planning": planning.by_shard_count,
    "start": planning.first_shard,
    "idle": planning.idle_requests,
    "reuse": reuse.against_reading,
    "lists": reuse.large_lists,
    "sizing": sizing.cores_for_a_gpu,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=MEASURES, help="Repeatable.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--daft-python", type=Path, help="Of an environment with Daft, for parquet."
    )
    parser.add_argument("--parquet-images", type=int, default=parquet.IMAGES)
    arguments = parser.parse_args()
    extras = {"parquet": (arguments.daft_python, arguments.parquet_images)}
    stay_on_loopback()
    with tempfile.TemporaryDirectory(prefix="shardtok-bench-") as scratch:
        model = in_new_process(make_model, Path(scratch, "model"))
        for name in arguments.only or MEASURES:
            print(f"\n## {name}\n\n{MEASURES[name].__doc__}", flush=True)
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                MEASURES[name](Path(folder), model, arguments.rounds, *extras.get(name, ()))


if __name__ == "__main__":
    main()
