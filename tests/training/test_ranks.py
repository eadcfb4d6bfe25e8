import json
import os
import subprocess
import sys

from tests.support.training import make_output, sample_ids

RANK = """
import json, sys, torch, torch.distributed as dist
from pipeline import TokenDataset
from pipeline.training import ranks
from tests.support.training import make_output

folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=2)
ranks.STORE_VALUE_BYTES = 50

def make():
    return TokenDataset(f"{folder}/tokens", shuffle=True, batch_size=4)

if rank == 0:
    dataset = make()
    make_output(f"{folder}/tokens", [10], first=3)
dist.barrier()
if rank == 1:
    dataset = make()
seen, total = [], 0
for batch in torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2):
    size = torch.tensor(len(batch["tokens"]))
    dist.all_reduce(size)
    total += int(size)
    seen += zip(batch["__shard__"], batch["__key__"])
print(json.dumps({"seen": seen, "total": total, "steps": [len(dataset), len(make())]}))
dist.destroy_process_group()
"""


def test_two_gloo_ranks_finish_an_epoch_of_uneven_shards_despite_a_top_up_between_them(tmp_path):
    counts = [1, 29, 3]  # 16 and 17 samples: one rank alone would have a fifth batch
    make_output(tmp_path / "tokens", counts)
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, tmp_path, str(rank)], stdout=subprocess.PIPE, env=loopback
        )
        for rank in range(2)
    ]
    try:
        reports = [json.loads(rank.communicate(timeout=200)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert sorted(tuple(each) for r in reports for each in r["seen"]) == sample_ids(counts)
    assert [report["total"] for report in reports] == [33, 33]
    assert [report["steps"] for report in reports] == [[5, 6], [5, 6]]
