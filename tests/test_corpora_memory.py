"""With its default limits, the real job takes a shard of huge things in bounded memory."""

import json
import tarfile

from pipeline.shards.compression import zstd
from pipeline.shards.write import ShardWriter
from tests.support.corpus import image_bytes, write_tar
from tests.support.pictures import black_png, run_capped

# Loads the libraries and the model's kernels, so that the cap applies to the data alone.
WARM_UP = """
    import json, pipeline
    def run(name):
        folder, model = sys.argv[1:]
        job = pipeline.Job(
            input=f"{folder}/{name}.tar", output=f"{folder}/{name}", model=model, view="crop:64",
            decode_threads=6, retries=0, executor="inline",
        )
        return pipeline.run(job).as_json()
    run("small")
"""


def test_huge_images_take_turns_and_those_over_a_limit_are_skipped(tmp_path, tiny_model):
    write_tar(tmp_path / "small.tar", {"a.jpg": image_bytes()})
    large = black_png(7200, 7200)  # 260 MB while it is decoded, so six need 1.5 GB
    with zstd.ZstdFile(tmp_path / "huge.tar", "w") as file, ShardWriter(file) as tar:
        member = tarfile.TarInfo("member.jpg")
        member.size = 900 * 2**20
        file.write(member.tobuf())
        for _ in range(900):
            file.write(bytes(2**20))
        tar.add("pixels", {"png": black_png(13_500, 13_500)})
        tar.add("aspect", {"png": black_png(180_000, 890)})
        for number in range(6):
            tar.add(str(number), {"png": large})
    printed = run_capped(WARM_UP, "print(json.dumps(run('huge')))", 600, tmp_path, tiny_model)
    summary = json.loads(" ".join(printed))
    assert summary["failed"] == []
    assert summary["samples"]["written"] == 6
    assert summary["skipped_by_reason"] == {"too_large": 2, "extreme_aspect": 1}
