"""Runs the code in docs/training.md and docs/packing.md, on the demo's tokens."""

import re
import shlex
import warnings
from pathlib import Path

import pytest
import tokenizers

from pipeline.tools.demo.photographs import load_photographs, write_shards
from tests.support.commands import shardtok_here
from tests.support.training import byte_tokenizer

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def demo(tmp_path_factory, tiny_model):
    """The demo's steps as it takes them without the hub, and without Ray."""
    folder = tmp_path_factory.mktemp("manual")
    shards, model, tokens = (folder / "demo" / name for name in ("shards", "model", "tokens"))
    write_shards(load_photographs(), shards)
    for command in (
        ("fit", "--trunk", tiny_model, "--codes", 256, "--to", model),
        ("run", "--model", model, "--output", tokens, "--executor", "inline"),
    ):
        done = shardtok_here(*command, "--input", shards, "--view", "bucket:512")
        assert done.returncode == 0, done.stderr
    return folder


def follow(page):
    """Returns the names that the page's Python has defined."""
    names = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", (DOCS / page).read_text(), re.S):
        if language == "python":
            exec(compile(code, page, "exec"), names)
        else:
            done = shardtok_here(*shlex.split(code)[1:], "--executor", "inline")
            assert done.returncode == 0, done.stderr
    return names


def test_the_first_models_loss_falls(demo, monkeypatch, capsys):
    monkeypatch.chdir(demo)
    names = follow("training.md")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 8
    assert losses[-1] < 0.7 * losses[0]
    assert len(names["rest"]) == len(names["dataset"]) - 1


def test_megatron_trains_on_whole_sequences_of_the_joined_export(demo, monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns of each GPU library that is absent
        from megatron.core.datasets import gpt_dataset, indexed_dataset, utils

    monkeypatch.chdir(demo)
    monkeypatch.setattr(tokenizers.Tokenizer, "from_pretrained", lambda name: byte_tokenizer())
    names = follow("packing.md")
    assert len(list(demo.glob("demo/pt/*/*.pt"))) == 12
    assert names["train_batch"].input_ids.shape == (2, 4096)
    held_out = [key for batch in names["val_batches"] for key in batch.__key__]
    assert {key.partition("/")[0] for key in held_out} == {"00002.tar"}
    assert names["lengths"] == [(4096,)] * len(names["rows"])
    assert (len(names["rows"]), names["result"].shards["processed"]) == (
        names["result"].sequences,
        0,
    )

    class Tokenizer:
        vocab_size, eod, unique_identifiers = 2**17, 0, "text"

    config = gpt_dataset.GPTDatasetConfig(
        random_seed=0,
        sequence_length=4096,
        tokenizer=Tokenizer(),
        path_to_cache="demo/cache",
        **dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], False),
        create_attention_mask=False,
    )
    joined = indexed_dataset.IndexedDataset("demo/all")
    every = joined.document_indices[:-1].astype("int32")
    samples = gpt_dataset.GPTDataset(joined, "demo/all", every, 8, utils.Split.train, config)
    packed = {tuple(s["input_ids"].tolist()) for s in names["TokenDataset"]("demo/packed")}
    assert {tuple(samples[n]["tokens"].tolist()) for n in range(len(samples))} == packed
