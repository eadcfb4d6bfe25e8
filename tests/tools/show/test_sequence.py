import numpy as np
import pytest

import pipeline
from pipeline.output.codec import PackedSequence
from pipeline.tools.show.sequence import Detokenizer, TextRun
from tests.support.commands import shardtok_here
from tests.support.packing import sample_of, write_chat_tokenizer
from tests.support.showing import CAPTION, show
from tests.support.training import (
    CODES,
    byte_tokenizer,
    grid_members,
    random_grid,
    write_output,
    write_text_tokenizer,
)


@pytest.fixture(scope="module")
def packed(tokens):
    text, to = write_text_tokenizer(tokens.with_name("text")), tokens.with_name("packed")
    flags = "--length=1024", "--layout={txt}{image}<eos>", "--executor=inline"
    done = shardtok_here("pack", tokens, "--to", to, "--text-tokenizer", text, *flags)
    assert done.returncode == 0, done.stderr
    return to


def test_a_sequence_is_text_with_its_images_abbreviated(packed):
    shown = show(packed, "000000", "--shard=part/a.tar", "--json").json
    assert shown == show(packed, "part/a.tar:a", "--json").json
    marks = "<|image|><|reserved_token_16|><|reserved_token_20|><boi>"
    text = f"{CAPTION}{marks}[320 image tokens]<|/image|><eos>"
    assert shown["samples"][1]["spans"] == [{"text": text, "loss": None}]
    assert shown["padding"] == 1024 - sum(sample["length"] for sample in shown["samples"])

    first = show(packed, "0")
    assert "caption 0000001<|image|>" in first.stdout and "--shard" in first.stderr
    assert "has a sequence 9" in show(packed, "9", status=2).stderr
    assert "packed from" in show(packed, "0", "--png=a.png", status=2).stderr


def test_a_text_tokenizer_that_has_moved_can_be_named(packed, tmp_path):
    text = packed.with_name("text")
    moved = text.rename(tmp_path / "text")
    try:
        bare = show(packed, "00000.tar:0")
        named = show(packed, "00000.tar:0", "--text-tokenizer", moved)
    finally:
        moved.rename(text)
    assert "shown as ids" in bare.stderr and "image tokens]" in bare.stdout
    assert "caption" in named.stdout and "caption" not in bare.stdout
    other = write_text_tokenizer(tmp_path / "other", marks=["<other>"])
    assert "not the one" in show(packed, "0", "--text-tokenizer", other, status=2).stderr


def test_the_loss_splits_the_text_and_marked_rows_are_written_once():
    tokenizer = byte_tokenizer()
    question, answer, row = tokenizer.encode("Q?").ids, tokenizer.encode("A.").ids, [900] * 5 + [0]
    ids = np.array([*row * 4, *question, *answer, 777, 1])
    sources = [{"shard": "a.tar", "key": "k", "start": 0, "length": 29}]
    sequence = PackedSequence(ids, ids, ids, sources, np.isin(np.arange(30), [26, 27, 28]))
    shown = Detokenizer(np.array([900]), tokenizer).show("a.tar", "000000", sequence)
    rows = "[3 × 5 image tokens, each row followed by <eos>][5 image tokens]<eos>"
    assert shown.samples[0].spans == [TextRun(f"{rows}Q?", False), TextRun("A.<777>", True)]
    assert (shown.padding, shown.loss_tokens) == (1, 3)


def test_the_report_of_a_pack_has_its_figures_and_an_example(packed, tmp_path):
    assert shardtok_here("report", packed, "--html", tmp_path / "page.html").returncode == 0
    page = (tmp_path / "page.html").read_text()
    counts = shardtok_here("status", packed, "--json").json["counts"]
    assert f"<b>{counts['padding'] / 4096:.1%}</b> padding" in page and "<b>1,024</b>" in page
    assert "--layout {txt}{image}&lt;eos&gt;" in page and "image tokens]&lt;|/image|&gt;" in page


def test_a_conversation_has_its_loss_marked(tmp_path):
    turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "<b>A cat."}]
    sample = sample_of({"conversations": turns}, [[[1, 2], [3, 4]]])
    tokens, packed = (
        write_output(tmp_path / "tokens", {"a.tar": {"k": sample}}),
        tmp_path / "packed",
    )
    text = write_chat_tokenizer(tmp_path / "text")
    options = {"length": 128, "chat": "json.conversations", "executor": "inline"}
    pipeline.pack(tokens, to=packed, text_tokenizer=text, **options)
    printed = show(packed, "k").stdout
    assert "[4 image tokens]<|/image|>What?" in printed and " ⟦<b>A cat.<|im_end|>⟧" in printed
    assert shardtok_here("report", packed, "--html", tmp_path / "page.html").returncode == 0
    assert "<mark>&lt;b&gt;A cat." in (tmp_path / "page.html").read_text()


def test_codes_that_have_their_ids_by_name_are_abbreviated(tmp_path):
    names = [f"<|visual token {code:06d}|>" for code in reversed(range(CODES))]
    marks = [
        "<|image start|>",
        "<|image token|>",
        "<|image end|>",
        "<|extra_200|>",
        "<|extra_201|>",
    ]
    text = write_text_tokenizer(tmp_path / "text", marks + names, image_token_offset=None)
    sample = {**grid_members("tokens", random_grid(0, (5, 3))), "txt": b"a cat"}
    tokens, packed = (
        write_output(tmp_path / "tokens", {"a.tar": {"k": sample}}),
        tmp_path / "packed",
    )
    options = {"length": 64, "image_template": "emu3", "executor": "inline"}
    pipeline.pack(tokens, to=packed, text_tokenizer=text, **options)
    printed = show(packed, "0", "--text-tokenizer", text / "tokenizer.json").stdout
    assert "[4 × 3 image tokens, each row followed by <|extra_200|>][3 image tokens]" in printed
