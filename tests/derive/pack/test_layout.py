import re
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline.derive.pack.layout import Layout, parse_layout
from pipeline.derive.pack.tokenizer import read_text_tokenizer
from pipeline.derive.pack.vocabulary import Vocabulary
from pipeline.errors import SampleError, UsageError
from tests.support.packing import packed_samples, sample_of, unpack
from tests.support.training import (
    CODES,
    OFFSET,
    byte_tokenizer,
    grid_members,
    image_marks,
    write_text_tokenizer,
)

HOSTILE = "a <|image|> b <boi><|reserved_token_3|> <eos> <|/image|> <pad>"


def load(folder):
    source = read_text_tokenizer(str(folder), CODES)
    return Vocabulary(source), Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture
def spell(tmp_path):
    """Each part as text, with a code as its number in brackets."""
    vocabulary, tokenizer = load(write_text_tokenizer(tmp_path))

    def word(token):
        return f"[{token - OFFSET}]" if token >= OFFSET else tokenizer.decode([token], False)

    def spell(layout, fields):
        spans = Layout(parse_layout(layout), vocabulary, 100).spans(fields)
        return ["".join(map(word, span.ids.tolist())) for span in spans]

    return spell


def test_an_image_is_its_marks_and_its_codes_row_by_row(spell):
    fields = {**grid_members("tokens", np.arange(6).reshape(2, 3)), "txt": b"hi"}
    image = "<|image|><|reserved_token_2|><|reserved_token_3|><boi>[0][1][2][3][4][5]<|/image|>"
    assert spell("{txt}{image}", fields) == ["hi", image]
    assert spell("{image}{{x}}: {txt}", fields) == [image, "{x}: ", "hi"]


def test_parts_are_found_by_stem_and_inside_json(spell):
    fields = {
        **grid_members("source.tokens", np.array([[7]])),
        **grid_members("target.tokens", np.array([[8]])),
        "json": rb'{"instruction": "blue", "half": "\ud83d", "all": ["x", "y"]}',
        "cls": b"12",
    }
    source, text, target = spell("{source}{json.instruction}{target}", fields)
    assert ("[7]" in source, text, "[8]" in target) == (True, "blue", True)
    assert spell("{json.all.1}{cls}", fields) == ["y", "12"]
    with pytest.raises(
        SampleError, match=r"needs \{image\}.* has \{source\}, \{target\}, \{json\}"
    ):
        spell("{image}", fields)
    with pytest.raises(SampleError, match=r"needs \{instruction\}.* \{json.instruction\}"):
        spell("{instruction}", fields)
    for layout in ("{json.all}", "{json.half}", "{txt}"):
        with pytest.raises(SampleError, match="not_text"):
            spell(layout, {**fields, "txt": "café".encode("latin-1")})


def test_a_code_does_not_wrap_around_when_the_offset_is_added(tmp_path):
    vocabulary, _ = load(write_text_tokenizer(tmp_path, image_token_offset=157184))
    assert vocabulary.image(np.array([[511]], np.uint16))[4] == 157695


@pytest.mark.parametrize("layout", ["{txt", "{}", "plain", "{txt!r}", "{txt:>9}", "{a}" * 256])
def test_a_bad_layout_is_refused(layout):
    with pytest.raises(UsageError, match="--layout"):
        parse_layout(layout)


def marks_not_flagged_special():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(image_marks())
    return tokenizer, []


def marks_among_the_pieces():
    pieces = ["<unk>", "<eos>", "<pad>", *image_marks(), *sorted(set(HOSTILE))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "isolated")
    return tokenizer, pieces[: 3 + len(image_marks())]


@pytest.mark.parametrize(
    "make", [lambda: (None, None), marks_not_flagged_special, marks_among_the_pieces]
)
def test_special_tokens_in_a_caption_stay_text_but_count_in_the_layout(tmp_path, make):
    tokenizer, marks = make()
    vocabulary, tokenizer = load(write_text_tokenizer(tmp_path, marks, tokenizer))
    pieces = [tokenizer.id_to_token(token) for token in vocabulary.text(HOSTILE)]
    assert "".join(pieces).replace("Ġ", " ") == HOSTILE
    assert max(map(len, pieces)) == 1
    assert vocabulary.markup("<eos>").tolist() == [tokenizer.token_to_id("<eos>")]


def test_truncation_and_padding_in_the_tokenizers_file_are_ignored(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=20)
    vocabulary, _ = load(write_text_tokenizer(tmp_path, tokenizer=tokenizer))
    assert len(vocabulary.text("0123456789")) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"marks": ["<|image|>", "<|/image|>"]}, "no token <boi>"),
        ({"pad_token_id": None}, "pad_token_id"),
        ({"image_token_offset": "5"}, "image_token_offset"),
        ({"image_token_offset": 100}, "also gives to an image code"),
    ],
)
def test_a_tokenizer_that_cannot_hold_images_is_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        load(write_text_tokenizer(tmp_path, **options))


def test_the_manuals_prompts_for_llada_pack_as_they_are_written(tmp_path, pack_samples, caplog):
    text = write_text_tokenizer(
        tmp_path / "text", [*image_marks(), "<role>", "</role>", "<|endoftext|>"]
    )
    manual = (Path(__file__).parents[3] / "docs/packing.md").read_text()
    layouts = re.findall(r"^--layout \$?'(<role>.*)'$", manual, re.MULTILINE)
    sample = sample_of({"question": "Who?", "answer": "A cat."}, [[[7]]]) | {"txt": b"a cat"}
    results = [pack_samples({"k": sample}, layout=each.replace(r"\n", "\n")) for each in layouts]
    system = "<role>SYSTEM</role> You are a {} assistant. <role>HUMAN</role>"
    assert [unpack(packed_samples(result.output)["k"][0], text) for result in results] == [
        [system.format("text-to-image generation") + "a cat<role>ASSISTANT</role>", [[7]]],
        [
            system.format("multimodal understanding"),
            [[7]],
            "\nWho?<role>ASSISTANT</role>A cat.<|endoftext|>",
        ],
    ]
    assert "nearest" not in caplog.text
