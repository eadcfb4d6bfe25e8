"""How near `shardtok plan` comes to the true number of tokens, on simulated corpora.

The tars have true headers and no pixels, so that terabytes need no disk.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from pipeline.job.options import Job
from pipeline.tools.plan.cost import CostModel
from pipeline.tools.plan.estimate import Effort, estimate_totals
from pipeline.wording import size
from tests.support.simulated import MIXES, PUBLISHED, Corpus

ROOTS = {"plain": "s3://simulated", "streamed": "http://simulated.invalid"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[20, 2000])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--access", choices=ROOTS, nargs="+", default=list(ROOTS))
    parser.add_argument("--view", default="bucket:512")
    options = parser.parse_args()
    job = Job(input=("unused",), output="unused", view=options.view)
    cost_of = CostModel(job, PUBLISHED).cost_of
    print("| shards | access | mix | corpus | read | requests | errors |")
    print("|---:|---|---|---:|---:|---:|---|")
    for shards in options.shards:
        for access in options.access:
            for name, mix in MIXES.items():
                errors = []
                for seed in range(options.seeds):
                    corpus = Corpus(mix, shards, seed, ROOTS[access])
                    totals = estimate_totals(corpus.shards, corpus, cost_of, Effort())
                    errors.append(f"{totals.sums['tokens'] / corpus.tokens(*job.views) - 1:+.1%}")
                whole = size(sum(shard.file.size for shard in corpus.shards))
                read = size(sum(corpus.reads)), f"{len(corpus.reads):,}"
                print(
                    "",
                    shards,
                    access,
                    name,
                    whole,
                    *read,
                    " ".join(errors),
                    "",
                    sep=" | ",
                    flush=True,
                )


if __name__ == "__main__":
    main()
