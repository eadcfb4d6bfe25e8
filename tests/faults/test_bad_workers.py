"""Real actors on four declared GPUs, of which one gives wrong ids and one fails every shard."""

import json
import os
import time
from functools import partial

from tests.support.cluster import ray_cluster
from tests.support.corpus import sample_members, shard_bytes, write_tar
from tests.support.standin import FailingEncoder, SimulatedEncoder, WrongEncoder


def test_bad_gpus_are_retired_and_named_and_cost_no_shard(
    job, clean, corpus, out, tmp_path, caplog
):
    hurry = tmp_path / "hurry"

    class Unhurried(SimulatedEncoder):
        """Leaves work for the failing GPU, however long its process takes to start again."""

        def encode_pixels(self, images):
            time.sleep(0 if hurry.exists() else 1)
            return super().encode_pixels(images)

    def by_gpu(*arguments):
        kinds = {"0": WrongEncoder, "1": FailingEncoder}
        return kinds.get(os.environ["CUDA_VISIBLE_DEVICES"], Unhurried)(*arguments)

    def watch(_progress):
        if caplog.text.count("is retired") == 2:
            hurry.touch()

    for number in range(4, 120):
        write_tar(corpus / f"{number:05d}.tar", sample_members(number, 1))
    with ray_cluster(num_cpus=4, num_gpus=4) as cluster:
        on_ray = partial(job, executor="ray", address=cluster.address, on_progress=watch)
        summary = on_ray(encoder=by_gpu, workers=4, retries=0)
    assert (summary.exit_status, summary.failed) == (0, [])
    assert shard_bytes(out) == clean()
    (record,) = out.glob("_meta/runs/*.json")
    (wrong, why), (failing, how) = sorted(
        json.loads(record.read_text())["hardware"]["retired_workers"].items()
    )
    assert "GPU 0" in wrong
    assert "probe disagrees" in why
    assert "GPU 1" in failing
    assert "ECC error" in how
    assert f"Workers that were retired: {wrong}; {failing}." in caplog.text
