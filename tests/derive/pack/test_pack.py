import hashlib
import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from webdataset import WebDataset

from pipeline import TokenDataset
from pipeline.storage import Storage
from tests.support.commands import shardtok, shardtok_here
from tests.support.corpus import shard_bytes
from tests.support.training import (
    OFFSET,
    PAD,
    grid_members,
    image_marks,
    make_output,
    random_grid,
    sample_ids,
    token_samples,
    write_output,
    write_text_tokenizer,
)


@pytest.fixture
def pack(tmp_path):
    write_text_tokenizer(tmp_path / "text")

    def pack(*more, to="packed", length=128, executor="inline"):
        to = to if "://" in to else tmp_path / to
        return (shardtok_here if executor == "inline" else shardtok)(
            *("pack", tmp_path / "tokens", "--to", to, "--length", length),
            *("--text-tokenizer", tmp_path / "text", "--executor", executor, "--json", *more),
        )

    return pack


def unpack(folder, text_tokenizer):
    """Reads each sample's parts back from the ids, as a language model would see them."""
    tokenizer = Tokenizer.from_file(str(text_tokenizer / "tokenizer.json"))

    def read(ids):
        marks = [tokenizer.id_to_token(token) for token in ids[:4] + ids[-1:]]
        if marks[0] != "<|image|>":
            return tokenizer.decode(ids, skip_special_tokens=False)
        assert marks[3:] == ["<boi>", "<|/image|>"]
        shape = [int(mark.removeprefix("<|reserved_token_")[:-2]) for mark in marks[1:3]]
        return (np.reshape(ids[4:-1], shape) - OFFSET).tolist()

    samples = []
    for sequence in TokenDataset(folder):
        ids, segments, parts = sequence["input_ids"], sequence["segments"], sequence["parts"]
        assert torch.equal(ids == PAD, segments == 0)
        assert torch.equal(parts == 0, segments == 0)
        for number, source in enumerate(sequence["sources.json"], 1):
            own = segments == number
            start = source["start"]
            assert own.nonzero().flatten().tolist() == list(range(start, start + source["length"]))
            values = [read(ids[own & (parts == part)].tolist()) for part in parts[own].unique()]
            samples.append((source["shard"], source["key"], values))
    return sorted(samples)


def test_unpacking_gives_back_every_grid_and_caption(tmp_path, pack):
    counts = [30, 1, 12]
    make_output(tmp_path / "tokens", counts)
    done = pack()
    assert done.returncode == 0, done.stderr
    assert unpack(tmp_path / "packed", tmp_path / "text") == [
        (shard, key, [f"caption {int(shard[:5])} {int(key)}", grid.tolist()])
        for shard, key in sample_ids(counts)
        for grid in [random_grid([int(shard[:5]), int(key)])]
    ]

    (batch,) = TokenDataset(tmp_path / "packed", batch_size=100)
    assert batch["input_ids"].shape == (done.json["sequences"], 128)
    assert batch["input_ids"].dtype == torch.int64
    assert done.json["samples"]["written"] == 43
    assert done.json["padding_share"] == pytest.approx((batch["input_ids"] == PAD).double().mean())
    plain = WebDataset(str(tmp_path / "packed/00000.tar"), shardshuffle=False).decode()
    first = next(iter(plain))["input_ids.npy"]
    assert (first.dtype, first.tolist()) == ("<u4", batch["input_ids"][0].tolist())
    recipe = json.loads((tmp_path / "packed/_meta/dataset.json").read_text())["recipe"]
    digest = hashlib.sha256((tmp_path / "text/tokenizer.json").read_bytes()).hexdigest()
    assert recipe["text_tokenizer"] == digest


def test_an_editing_layout_packs_two_images_of_one_view(tmp_path, pack):
    fields = {"json": b'{"instruction": "add <boi>"}'}
    for code, stem in enumerate(["source.lo", "source.hi", "target.lo", "target.hi"]):
        fields |= grid_members(f"{stem}.tokens", np.array([[code]]))
    write_output(tmp_path / "tokens", {"a.tar": {"k": fields}}, ["hi=exact", "lo=square:32"])
    layout = "--layout", "{source}{json.instruction}{target}<eos>"
    unchosen = pack(*layout)
    assert (unchosen.returncode, "--view" in unchosen.stderr) == (2, True)
    assert pack(*layout, "--view", "hi").returncode == 0
    assert unpack(tmp_path / "packed", tmp_path / "text") == [
        ("a.tar", "k", [[[1]], "add <boi>", [[3]], "<eos>"])
    ]


def test_samples_that_cannot_be_packed_are_counted_and_listed(tmp_path, pack):
    image = grid_members("tokens", random_grid(0, (10, 12)))
    shards = {
        "a.tar": {"fits": {**image, "txt": b"abc"}, "bare": image},
        "b.tar": {"long": {**image, "txt": b"abcd"}},
    }
    write_output(tmp_path / "tokens", shards)
    done = pack()
    assert (done.returncode, done.json["samples"]["skipped"]) == (0, 2)
    assert done.json["padding_share"] == 0
    listed = shardtok_here("status", tmp_path / "packed", "--skipped").json_lines
    assert [(row["shard"], row["key"], row["reason"]) for row in listed] == [
        ("a.tar", "bare", "missing_field"),
        ("b.tar", "long", "too_long"),
    ]
    assert list(shard_bytes(tmp_path / "packed")) == ["a.tar"]


def test_a_rerun_packs_only_what_is_new_changed_or_lost(tmp_path, pack):
    make_output(tmp_path / "tokens", [5, 5, 5])
    assert pack().json["shards"]["processed"] == 3
    assert pack().json["shards"]["processed"] == 0
    (tmp_path / "packed/00000.tar").unlink()
    write_output(tmp_path / "tokens", {f"0000{n}.tar": token_samples(9, 4) for n in (1, 3)})
    assert pack().json["shards"]["processed"] == 3
    assert pack(to="fresh").returncode == 0
    assert shard_bytes(tmp_path / "packed") == shard_bytes(tmp_path / "fresh")
    refused = pack(length=256)
    assert (refused.returncode, "length 128" in refused.stderr) == (2, True)
    write_text_tokenizer(tmp_path / "text", image_marks(sides=65))
    refused = pack()
    assert (refused.returncode, "text_tokenizer sha256:" in refused.stderr) == (2, True)


def test_ray_packs_the_same_bytes_to_s3(tmp_path, pack, ray_address, s3):
    make_output(tmp_path / "tokens", [9, 4, 6])
    done = pack("--address", ray_address, to=f"{s3}/packed", executor="ray")
    assert done.returncode == 0, done.stderr
    assert pack().json["shards"]["done"] == done.json["shards"]["done"] == 3
    for name, data in shard_bytes(tmp_path / "packed").items():
        assert Storage().read(f"{s3}/packed/{name}") == data


def test_a_shard_of_mixed_sizes_has_under_two_percent_of_padding(tmp_path, pack):
    shapes = np.random.default_rng(0).integers(8, 50, (2000, 2))
    samples = {n: grid_members("tokens", random_grid(n, list(s))) for n, s in enumerate(shapes)}
    write_output(tmp_path / "tokens", {"a.tar": samples})
    figures = pack("--layout", "{image}", length=8192).json
    assert figures["tokens"] == (shapes.prod(axis=1) + 5).sum()
    assert figures["padding_share"] == pytest.approx(
        1 - figures["tokens"] / (8192 * len(TokenDataset(tmp_path / "packed")))
    )
    assert figures["padding_share"] < 0.02


def test_only_committed_shards_are_packed(tmp_path, pack):
    tokens = make_output(tmp_path / "tokens", [3, 3])
    (tokens / "00001.tar").rename(tokens / "uncommitted.tar")
    done = pack()
    assert (done.returncode, done.json["failed"][0]["reason"]) == (1, "missing_shard")
    assert pack("--exclude", "00001.tar").returncode == 0
    assert list(shard_bytes(tmp_path / "packed")) == ["00000.tar"]


def test_a_job_file_names_the_output_and_its_unfinished_shards_follow_later(
    tmp_path, corpus, tiny_model
):
    job, text = tmp_path / "job.yaml", write_text_tokenizer(tmp_path / "text")
    places = {"input": corpus, "output": tmp_path / "tokens", "model": tiny_model}
    job.write_text(json.dumps({**places, "executor": "inline"}, default=str))
    command = "pack", job, "--to", tmp_path / "packed", "--length", 512, "--text-tokenizer", text

    shardtok_here("run", job, "--limit", 1)
    assert "3 unfinished shard" in shardtok_here(*command, "--executor", "inline").stderr
    shardtok_here("run", job)
    assert "(3 by this run)" in shardtok_here(*command, "--executor", "inline").stdout
    assert unpack(tmp_path / "packed", text) == [
        (sample["__shard__"], sample["__key__"], [sample["txt"], sample["tokens"].tolist()])
        for sample in TokenDataset(tmp_path / "tokens")
    ]


def test_a_layout_that_only_later_shards_can_fill_is_taken(tmp_path, pack):
    bare = {"k": grid_members("tokens", random_grid(0))}
    write_output(tmp_path / "tokens", {"a.tar": bare, "b.tar": token_samples(0, 2)})
    assert pack().json["samples"] == {"written": 2, "skipped": 1, "filtered": 0, "removed": 0}


@pytest.mark.parametrize("part", [b"caption", b"descr", b"ustar"])
def test_a_damaged_shard_and_a_missing_size_token_fail_only_their_shards(tmp_path, pack, part):
    wide = {"k": {**grid_members("tokens", random_grid(0, (1, 70))), "txt": b"x"}}
    write_output(make_output(tmp_path / "tokens", [3, 3]), {"wide.tar": wide})
    damaged = tmp_path / "tokens/00001.tar"
    damaged.write_bytes(damaged.read_bytes().replace(part, b"(" * len(part)))
    done = pack()
    assert (done.returncode, list(shard_bytes(tmp_path / "packed"))) == (1, ["00000.tar"])
    assert [row["reason"] for row in done.json["failed"]] == ["changed_shard", "missing_token"]
    assert "<|reserved_token_70|>" in done.stderr


def test_a_job_that_cannot_work_writes_nothing(tmp_path, pack):
    before = shard_bytes(make_output(tmp_path / "tokens", [3]))
    results = {
        "has {image}, {txt}": pack("--layout", "{text}{image}"),
        "--length is 8": pack(length=8),
        "is the output that is read": pack(to="tokens"),
        "overlaps": pack(to="tokens/packed"),
        "has no view 'hi'": pack("--view", "hi"),
    }
    write_text_tokenizer(tmp_path / "text", image_marks(sides=0))
    results["no token <|reserved_token_"] = pack()
    (tmp_path / "text/config.json").unlink()
    results["has no config.json"] = pack()
    for message, done in results.items():
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "packed").exists()
    assert shard_bytes(tmp_path / "tokens") == before
