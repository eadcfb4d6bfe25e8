"""Megatron-Energon itself reads the exports."""

import json
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from megatron import energon

import pipeline
from pipeline.errors import UsageError
from pipeline.output.codec import encode_grid
from tests.support.commands import shardtok_here
from tests.support.packing import edit_manifest, sequences_in
from tests.support.training import (
    grid_members,
    make_output,
    random_grid,
    token_samples,
    write_output,
    write_text_tokenizer,
)


@dataclass(kw_only=True)
class Whole(energon.Sample):
    fields: dict


@energon.stateless
def cook(crude):
    return Whole(**energon.basic_sample_keys(crude), fields=dict(crude))


class Encoder(energon.TaskEncoder):
    cookers = (energon.Cooker(cook),)


def read(path, split="train"):
    workers = energon.WorkerConfig(rank=0, world_size=1, num_workers=0)
    dataset = energon.get_val_dataset(
        path, split_part=split, worker_config=workers, batch_size=None, task_encoder=Encoder()
    )
    return [sample.fields for sample in energon.get_loader(dataset)]


def export(source, to, **options):
    result = pipeline.export(source, to=to, format="energon", executor="inline", **options)
    assert result.exit_status == 0, result.failed
    return result


def test_it_reads_every_sequence_and_the_val_split(tmp_path):
    tokens, packed, out = (
        make_output(tmp_path / "tokens", [20, 7, 9]),
        tmp_path / "p",
        tmp_path / "e",
    )
    text = write_text_tokenizer(tmp_path / "text")
    pipeline.pack(tokens, to=packed, length=96, text_tokenizer=text, executor="inline")
    result = export(packed, out, val_shards="*2.tar")
    train, val = read(out), read(out, "val")
    assert [s["input_ids.npy"].tolist() for s in train + val] == [
        sequence.input_ids.tolist() for sequence in sequences_in(packed)
    ]
    assert {source["shard"] for s in val for source in s["sources.json"]} == {"00002.tar"}
    assert len({s["__key__"] for s in train + val}) == result.sequences
    assert json.loads((out / "_meta/dataset.json").read_text())["format"] == 2
    assert shardtok_here("verify", out).returncode == 0
    with pytest.raises(UsageError, match="matches no shard"):
        export(packed, tmp_path / "other", val_shards="val*")


def test_keys_are_unique_whatever_the_names(tmp_path):
    keys = ["k", "d/k", "k", "k~2", "猫", "x" * 200]
    shards = ["a.tar", "a/d.tar", "v1.2/{b,c}.tar", "__background__/0.tar", "é: 1.tar"]
    samples = [(key, grid_members("tokens", np.array([[n]]))) for n, key in enumerate(keys)]
    export(write_output(tmp_path / "tokens", dict.fromkeys(shards, samples)), tmp_path / "e")
    found = read(tmp_path / "e")
    assert [s["tokens.npy"].item() for s in found] == list(range(len(keys))) * len(shards)
    assert len({s["__key__"] for s in found}) == len(found)
    assert "a/d.tar/猫" in {s["__key__"] for s in found}


def test_a_top_up_and_a_lost_index_reach_the_dataset(tmp_path):
    tokens, out = make_output(tmp_path / "tokens", [3, 2]), tmp_path / "e"
    export(tokens, out)
    write_output(tokens, {"00002.tar": token_samples(2, 4)})
    (out / "00000.tar.idx").unlink()
    assert export(tokens, out).shards["processed"] == 2
    (out / ".nv-meta/split.yaml").unlink()
    assert export(tokens, out).shards["processed"] == 0
    assert [(s["txt"], s["tokens.npy"].tolist()) for s in read(out)] == [
        (f"caption {shard} {n}", random_grid([shard, n]).tolist())
        for shard, count in enumerate([3, 2, 4])
        for n in range(count)
    ]


def test_one_view_can_be_picked(tmp_path):
    fields = grid_members("lo.tokens", np.array([[1]])) | grid_members("hi.tokens", np.eye(2))
    tokens = write_output(tmp_path / "tokens", {"a.tar": {"k": fields}}, ["hi=exact", "lo=exact"])
    assert export(tokens, tmp_path / "all").tokens == 5
    assert export(tokens, tmp_path / "hi", view="hi").tokens == 4
    assert read(tmp_path / "hi")[0]["tokens.npy"].shape == (2, 2)


def test_latents_are_exported_too(tmp_path):
    latents, fields = np.ones((2, 4, 3, 5), "<f2"), {}
    for view in ("hi", "lo"):
        fields |= encode_grid(f"{view}.latents", latents, {"source": "jpg"}, None)
    source = write_output(tmp_path / "latents", {"a.tar": {"k": fields}}, ["hi=exact", "lo=exact"])
    assert export(edit_manifest(source, codebook_size=None), tmp_path / "e", view="hi").tokens == 15
    (sample,) = read(tmp_path / "e")
    assert [name for name in sample if name.endswith(".npy")] == ["latents.npy"]
    assert np.array_equal(sample["latents.npy"], latents)


def test_a_blend_follows_its_weights_and_validates_on_a_third_export(tmp_path):
    for first, name in enumerate(["a", "b", "held"]):
        export(make_output(tmp_path / f"{name}-tokens", [10], first), tmp_path / name)
    blend = [{"weight": 3, "path": "./a"}, {"weight": 1, "path": "./b"}]
    splits = {"train": {"blend": blend}, "val": {"path": "./held", "split_part": "train"}}
    mix = tmp_path / "mix.yaml"
    kind = {"__module__": "megatron.energon", "__class__": "MetadatasetV2"}
    mix.write_text(json.dumps({**kind, "splits": splits}))
    dataset = energon.get_train_dataset(
        mix,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=0),
        batch_size=None,
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
    )
    drawn = zip(range(600), energon.get_loader(dataset), strict=False)
    shards = Counter(sample.__key__.partition("/")[0] for _, sample in drawn)
    assert shards.keys() == {"00000.tar", "00001.tar"}
    assert shards["00000.tar"] / 600 == pytest.approx(0.75, abs=0.06)
    assert [s["txt"] for s in read(mix, "val")] == [f"caption 2 {n}" for n in range(10)]
