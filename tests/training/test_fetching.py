import hashlib
import json
import shutil

import pytest
from torch.utils.data import DataLoader

import pipeline
from pipeline import TokenDataset
from pipeline.errors import ShardError
from pipeline.output.blocks import Blocks
from pipeline.output.records import as_mapping
from pipeline.training import fetching
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, write_tar
from tests.support.s3 import upload
from tests.support.training import (
    commit_output,
    ids_in,
    make_output,
    sample_ids,
    write_text_tokenizer,
)


@pytest.mark.parametrize("write", [make_output, commit_output], ids=["no blocks", "blocks"])
def test_the_order_is_that_of_the_first_release(tmp_path, write, monkeypatch):
    monkeypatch.setattr(fetching, "REQUEST_BYTES", 100_000)
    options = {"batch_size": 8, "shuffle_buffer": 20}
    dataset = TokenDataset(write(tmp_path, [150, 40, 97]), True, 7, 1, 2, **options)
    dataset.set_epoch(1)
    ids = ids_in(DataLoader(dataset, batch_size=None, num_workers=2))
    assert hashlib.sha256(repr(ids).encode()).hexdigest()[:16] == "6a9b2c49369ca5b7"


@pytest.mark.parametrize("mix_shards", [None, 2])
def test_many_readers_of_few_shards_fetch_about_their_share(tmp_path, s3, proxy, mix_shards):
    upload(commit_output(tmp_path, [800, 800]), f"{s3}/tokens")
    options = {"mix_shards": mix_shards, "storage_options": {"endpoint_url": proxy.endpoint}}
    seen = []
    for rank in range(8):
        seen += ids_in(TokenDataset(f"{s3}/tokens", True, 0, rank, 8, batch_size=50, **options))
    assert sorted(seen) == sample_ids([800, 800])
    ranges = [r.headers["range"][6:].split("-") for r in proxy.requests if r.reads(".tar")]
    fetched = sum(int(last) + 1 - int(first) for first, last in ranges)
    assert fetched < 1.25 * sum(path.stat().st_size for path in tmp_path.glob("*.tar"))


@pytest.mark.parametrize("write", [make_output, commit_output], ids=["no blocks", "blocks"])
def test_a_flipped_byte_is_found_before_its_sample_is_given(tmp_path, write):
    shard = write(tmp_path, [100]) / "00000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"caption 0 70", b"caption 0 XX"))
    captions = []
    with pytest.raises(ShardError, match=r"00000\.tar was redone or damaged"):
        captions.extend(s["txt"] for s in TokenDataset(tmp_path, True, mix_shards=1))
    assert "caption 0 XX" not in captions


@pytest.mark.parametrize("mix_shards", [None, 1])
def test_a_shard_that_changes_under_a_reader_of_a_part_is_an_error(tmp_path, mix_shards):
    dataset = TokenDataset(commit_output(tmp_path, [100]), True, 0, 0, 2, mix_shards=mix_shards)
    commit_output(tmp_path, [100], removed={("00000.tar", "0000")})
    with pytest.raises(ShardError, match=r"00000\.tar was redone"):
        list(dataset)


@pytest.mark.parametrize("loss", ["ledger", "receipts", "other blocks"])
def test_the_mixed_order_does_not_depend_on_the_receipts(tmp_path, loss):
    def read():
        return ids_in(TokenDataset(tmp_path, True, batch_size=9, mix_shards=2, shuffle_buffer=50))

    commit_output(tmp_path, [70, 64, 5])
    expected = read()
    if loss == "ledger":
        (tmp_path / "_meta/ledger.jsonl.gz").unlink()
    elif loss == "receipts":
        shutil.rmtree(tmp_path / "_meta/receipts")
    else:
        first, second, _ = sorted((tmp_path / "_meta/receipts").iterdir())
        blocks = json.loads(second.read_text())["blocks"]
        first.write_text(json.dumps(json.loads(first.read_text()) | {"blocks": blocks}))
    assert read() == expected


def test_run_and_pack_record_the_blocks_that_a_scan_finds(tmp_path, tiny_model):
    keys = [f"{'längé' * (n % 30)}{n}" for n in range(70)]  # most need a pax header
    image = image_bytes(0, (32, 32))
    members = {f"{k}.{f}": data for k in keys for f, data in (("jpg", image), ("txt", b"a cat"))}
    source, tokens, packed = (
        write_tar(tmp_path / "in/a.tar", members),
        *map(tmp_path.joinpath, ("tokens", "packed")),
    )
    options = {"model": tiny_model, "view": "square:32", "executor": "inline"}
    pipeline.run(pipeline.Job(input=source, output=tokens, **options))
    flags = "--length", 24, "--text-tokenizer", write_text_tokenizer(tmp_path / "text")
    done = shardtok_here("pack", tokens, "--to", packed, *flags, "--executor", "inline")
    assert done.returncode == 0, done.stderr
    for output in (tokens, packed):
        (receipt,) = (output / "_meta/receipts").iterdir()
        with (output / "a.tar").open("rb") as file:
            assert json.loads(receipt.read_text())["blocks"] == as_mapping(Blocks.scan(file))
    assert sorted(s["__key__"] for s in TokenDataset(tokens, True, mix_shards=1)) == sorted(keys)
