"""`pack` and `export` as functions, and what the commands tell their user."""

import json

import numpy as np
import pytest

import pipeline
from pipeline.derive.export.api import ExportResult
from pipeline.derive.pack.api import PackResult
from pipeline.derive.result import DeriveResult
from tests.support.commands import shardtok_here
from tests.support.packing import edit_manifest, sample_of
from tests.support.training import (
    grid_members,
    image_marks,
    make_output,
    random_grid,
    write_output,
    write_text_tokenizer,
)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text_tokenizer("text")


def pack(*more, to="packed", length=128, text="text"):
    flags = "--to", to, "--length", length, "--text-tokenizer", text, "--executor", "inline"
    return shardtok_here("pack", "tokens", *flags, *more)


def test_the_functions_attributes_are_the_commands_json_keys():
    tokens, inline = make_output("tokens", [5, 4]), {"executor": "inline"}
    packed = pipeline.pack(tokens, to="packed", length=128, text_tokenizer="text", **inline)
    exported = pipeline.export("packed", to="bin", format="megatron", **inline)
    flags = "--to", "bin", "--format", "megatron", "--json"
    for result, kind, printed in (
        (packed, PackResult, pack("--json").json),
        (exported, ExportResult, shardtok_here("export", "packed", *flags).json),
    ):
        assert kind.__annotations__.keys() | DeriveResult.__annotations__.keys() == printed.keys()
        assert result.shards == printed["shards"] | {"processed": 2}
        for key in printed.keys() - {"run", "shards"}:
            assert getattr(result, key) == printed[key], key
    with pytest.raises(pipeline.ShardtokError, match="Did you mean 'workers'"):
        pipeline.export("packed", to="bin", format="megatron", worker=1)


def test_mistakes_on_the_command_line_name_the_right_flag():
    make_output("tokens", [2])
    assert pack(text="text/tokenizer.json").returncode == 0
    same_options = "--to", "packed", "--length", 128, "--text-tokenizer", "text"
    for message, done in {
        "with --to.": shardtok_here("pack", "tokens", "--output", "packed"),
        "--to is required": shardtok_here("export", "tokens", "--format", "parquet"),
        "pass --length 128": pack(length=64),
        "another --to": shardtok_here("pack", make_output("other", [1]), *same_options),
        "only one of": pack("--chat", "json.c", "--layout", "{txt}"),
        "takes two fields": pack("--interleave", "json.texts"),
    }.items():
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
        assert "another --output" not in done.stderr
    usage = shardtok_here("pack", "--help").stdout
    assert ("TOKENS" in usage, "OUTPUT" in usage, "--output" in usage) == (True, False, False)


def test_latents_are_refused_by_name():
    edit_manifest(make_output("tokens", [2]), codebook_size=None)
    formats = "llada-pt", "megatron", "parquet"
    exports = [shardtok_here("export", "tokens", "--to", "out", "--format", f) for f in formats]
    for done in (pack(), *exports):
        assert (done.returncode, "holds latents" in done.stderr) == (2, True), done.stderr


def test_images_that_the_layout_leaves_out_are_reported():
    write_output("tokens", {"a.tar": {"k": sample_of({}, [[[1]], [[2]], [[3]]])}})
    for _ in range(2):  # a rerun packs nothing, and still knows
        done = pack("--layout", "{1}", "--json")
        assert (done.json["unused_images"], "leaves 2 images" in done.stderr) == (2, True)


def test_a_misspelled_special_token_is_warned_of_with_the_nearest():
    write_text_tokenizer("text", ["<|endoftext|>", *image_marks()])
    make_output("tokens", [2])
    done = pack("--layout", "{txt}{image}<|endoftxt|>")
    assert done.returncode == 0
    assert "<|endoftxt|>" in done.stderr
    assert "The nearest is <|endoftext|>." in done.stderr
    assert "nearest" not in pack("--layout", "1 < 2 > {txt}<|endoftext|>", to="right").stderr


def test_the_advised_length_and_view_give_the_advised_padding():
    geometry = {"source": "jpg", "original_size": [4000, 3000], "processed_size": [896, 672]}
    photograph = grid_members("hi.tokens", random_grid(0, (42, 56)))
    photograph["hi.tokens.json"] = json.dumps(geometry).encode()
    photograph |= grid_members("lo.tokens", random_grid(0, (20, 25)))
    views = ["hi=native:800", "lo=bucket:512"]
    write_output("tokens", {"a.tar": dict.fromkeys(range(48), photograph)}, views)
    flags = "--layout", "{image}", "--json"
    done = pack(*flags, "--view", "hi", length=8192)
    assert done.json["padding_share"] > 0.11
    length, view = done.json["padding_with"]
    assert (view, f"With {length}, the padding would be" in done.stderr) == ("--view lo", True)
    longer = pack(*flags, "--view", "hi", to="longer", length=length.split()[1]).json
    smaller = pack(*flags, "--view", "lo", to="smaller", length=8192).json
    shares = [longer["padding_share"], smaller["padding_share"]]
    assert shares == pytest.approx(list(done.json["padding_with"].values()))
    assert (max(shares) < 0.08, smaller["padding_with"]) == (True, {})


def test_a_view_that_the_output_lacks_is_advised_too():
    geometry = {"source": "jpg", "original_size": [4000, 3000], "processed_size": [896, 672]}
    photograph = grid_members("tokens", np.ones((42, 56)))
    photograph["tokens.json"] = json.dumps(geometry).encode()
    write_output("tokens", {"a.tar": dict.fromkeys(range(48), photograph)})
    assert "`run --view bucket:512`" in pack("--layout", "{image}", length=8192).stdout


def test_a_huge_caption_is_skipped_without_being_tokenized_whole(pack_samples, monkeypatch):
    from pipeline.derive.pack.vocabulary import CHUNK_CHARACTERS, Vocabulary

    sizes, real = [], Vocabulary.text
    monkeypatch.setattr(Vocabulary, "text", lambda *a: sizes.append(len(a[1])) or real(*a))
    image = grid_members("tokens", random_grid(0))
    samples = {n: image | {"txt": b"word " * n} for n in (1, 2, 700_000, 2_000_000)}
    assert pack_samples(samples).skipped_by_reason == {"too_long": 2}
    assert sum(sizes) < 2 * CHUNK_CHARACTERS
