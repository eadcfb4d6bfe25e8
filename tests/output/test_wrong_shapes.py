"""Valid JSON of the wrong shape in an output's records gives no traceback, and costs no shard."""

import gzip
import json
import os
import random
import shutil

import pytest

import pipeline
from pipeline.errors import UsageError
from tests.support.corpus import image_bytes, shard_bytes, write_tar
from tests.support.standin import simulate

DRAWN = int(os.getenv("SHARDTOK_SHAPES", "8"))
WRONG = [None, 7, "text", [[1]], {"a": {"b": None}}]
RECORDS = [
    "_meta/dataset.json",
    "_meta/ledger*",
    "_meta/receipts/*",
    "_meta/leases/*",
    "_meta/trash/*.receipt",
    "_meta/probe.json",
    "index.json",
    "sizes.json",
]


def misshapen(value, wrong, depth=2):
    """`value` with each of its parts in turn replaced by `wrong`."""
    yield wrong
    if depth and isinstance(value, dict):
        for key, part in value.items():
            yield from ({**value, key: each} for each in misshapen(part, wrong, depth - 1))
    elif depth and isinstance(value, list) and value:
        yield from ([each, *value[1:]] for each in misshapen(value[0], wrong, depth))


@pytest.fixture(scope="module")
def sound(tmp_path_factory, tiny_model):
    """One finished shard with a skipped sample, and one in the trash."""
    folder = tmp_path_factory.mktemp("shapes")
    options = {"input": folder / "in", "model": tiny_model, "view": "square:32"}
    write_tar(folder / "in/a.tar", {"0.jpg": image_bytes(), "1.jpg": b"junk"})
    pruned = write_tar(folder / "in/b.tar", {"0.jpg": image_bytes(1)})
    simulate(output=folder / "out", executor="inline", **options)
    pruned.unlink()
    simulate(output=folder / "out", executor="inline", prune=True, **options)
    write_tar(pruned, {"0.jpg": image_bytes(1)})
    return folder / "out", {"executor": "inline", **options}


@pytest.mark.parametrize("pattern", RECORDS)
def test_status_verify_and_run_outlast_a_record_of_the_wrong_shape(
    sound, tmp_path, pattern, monkeypatch
):
    monkeypatch.setattr("pipeline.output.lease.WATCH_SECONDS", 0)
    monkeypatch.setattr("pipeline.tools.status.watch_holder.__defaults__", (-1,))
    original, options = sound
    (path,) = original.glob(pattern)
    pack, unpack = (gzip.compress, gzip.decompress) if path.suffix == ".gz" else (bytes, bytes)
    record = json.loads(unpack(path.read_bytes()))
    shapes = [each for wrong in WRONG for each in misshapen(record, wrong)]
    for number, shape in enumerate(random.Random(0).sample(shapes, min(len(shapes), DRAWN))):
        out = shutil.copytree(original, tmp_path / str(number))
        (out / path.relative_to(original)).write_bytes(pack(json.dumps(shape).encode()))
        try:
            assert pipeline.status(out).shards["done"] == 1
            list(pipeline.status(out, skipped=True))
            pipeline.verify(out)
            assert simulate(output=out, **options).shards["done"] == 2
            assert shard_bytes(out)["a.tar"] == (original / "a.tar").read_bytes()
        except UsageError as error:
            assert pattern == "_meta/dataset.json", (shape, error)
        except Exception as error:
            error.add_note(f"with {shape}")
            raise
