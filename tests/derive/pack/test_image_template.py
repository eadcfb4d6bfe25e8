"""The oracles are `transformers`' processors, whose placeholders its id mappings then fill."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from transformers.models.chameleon.modeling_chameleon import ChameleonImageVocabularyMapping
from transformers.models.emu3.modeling_emu3 import Emu3ImageVocabularyMapping

import pipeline
from pipeline.errors import UsageError
from tests.support.corpus import image_bytes, write_tar
from tests.support.families import DISCRETE
from tests.support.operating import tokenize
from tests.support.packing import edit_manifest, packed_samples
from tests.support.training import (
    CODES,
    OFFSET,
    byte_tokenizer,
    grid_members,
    random_grid,
    write_output,
    write_text_tokenizer,
)

GRID = random_grid(0, (10, 12))
SHUFFLED = np.random.default_rng(0).permutation(CODES)


@pytest.fixture
def pack(tmp_path):
    def pack(family, grid=GRID, **options):
        sample = {**grid_members("tokens", grid), "txt": b"a cat"}
        tokens = write_output(tmp_path / "tokens", {"a.tar": {"k": sample}})
        edit_manifest(tokens, recipe={"views": ["exact"], "model_config": {"family": family}})
        places = {"to": tmp_path / "packed", "text_tokenizer": tmp_path / "text"}
        pipeline.pack(tokens, length=256, executor="inline", **places, **options)
        return packed_samples(tmp_path / "packed")["k"][0]

    return pack


def save_model(folder, named, more=(), **config):
    """As `transformers` saves a model with these named tokens. Returns its tokenizer."""
    backend = byte_tokenizer()
    backend.add_tokens(list(more))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", extra_special_tokens=named
    )
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return tokenizer


def filled(processor, text, size, codes, **options):
    ids = processor(images=Image.new("RGB", size), text=text, return_tensors="pt", **options)
    ids = ids["input_ids"][0]
    ids[ids == processor.image_token_id] = torch.as_tensor(codes).flatten().long()
    return ids.tolist()


def test_emu3(tmp_path, pack):
    named = {
        "image_token": "<image>",
        "boi_token": "<|image start|>",
        "eoi_token": "<|image end|>",
        "image_wrapper_token": "<|image token|>",
        "eof_token": "<|extra_201|>",
    }
    names = [*(f"<|visual token {code:06d}|>" for code in SHUFFLED), "<|extra_200|>"]
    tokenizer = save_model(tmp_path / "text", named, names)
    processor = transformers.Emu3Processor(
        transformers.Emu3ImageProcessor(min_pixels=64), tokenizer
    )
    codes = Emu3ImageVocabularyMapping(tokenizer.get_vocab()).convert_img2bpe(torch.tensor(GRID))
    expected = filled(processor, "a cat<image>", (96, 80), codes)
    assert pack("emu3", layout="<s>{txt}{image}") == expected


def test_chameleon(tmp_path, pack):
    named = {"image_token": "<image>", "boi_token": "<racm3:break>", "eoi_token": "<eoss>"}
    spelled = ("".join("ABCDEFGHIJ"[int(digit)] for digit in str(code)) for code in SHUFFLED)
    tokenizer = save_model(tmp_path / "text", named, [f"IMGIMG{each}Z" for each in spelled])
    processor = transformers.ChameleonProcessor(
        transformers.ChameleonImageProcessor(), tokenizer, GRID.size
    )
    mapping = ChameleonImageVocabularyMapping(tokenizer.get_vocab())
    codes = mapping.convert_img2bpe(torch.tensor(GRID))
    expected = filled(processor, "a cat<image>", (64, 64), codes, return_for_text_completion=True)
    assert pack("chameleon") == expected


def test_apertus(tmp_path, pack):
    marks = "image", "audio", "boi", "eoi", "image_wrapper", "eol", "boa", "eoa"
    named = {f"{mark}_token": f"<|{mark}|>" for mark in marks}
    tokenizer = save_model(tmp_path / "text", named, image_token_offset=OFFSET)
    processor = transformers.Apertus1p5Processor(
        transformers.Apertus1p5ImageProcessor(), transformers.EncodecFeatureExtractor(), tokenizer
    )
    assert pack("emu3.5") == filled(processor, "a cat<|image|>", (192, 160), GRID + OFFSET)


def test_janus_prompts_as_its_processor_does_and_codes_follow_the_vocabulary(tmp_path, pack):
    named = {"image_token": "<image>", "boi_token": "<begin_of_image>", "eoi_token": "<end>"}
    tokenizer = save_model(tmp_path / "text", named, text_config={"vocab_size": 400})
    processor = transformers.JanusProcessor(transformers.JanusImageProcessor(), tokenizer)
    prompt = processor(text="a cat", generation_mode="image")["input_ids"][0]
    assert pack("janus") == [*map(int, prompt), *(GRID.ravel() + 400)]


def test_glm_images_codes_have_no_offset(tmp_path, pack):
    from tokenizers import models

    pieces = [*(f"<|dit_token_{n}|>" for n in range(CODES + 2)), "<pad>", *"a ct"]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    marks = {"image_start_token_id": CODES, "image_end_token_id": CODES + 1}
    write_text_tokenizer(tmp_path / "text", [], tokenizer, image_token_offset=None, **marks)
    assert pack("glm-image", layout="{image}") == [CODES, *GRID.ravel(), CODES + 1]


def test_dimoo_ends_every_row(tmp_path, pack):
    write_text_tokenizer(tmp_path / "text", image_token_offset=None, vocab_size=134548)
    ids = pack("vqmodel", np.array([[1], [2]]), layout="{image}")
    assert ids == [126349, 126357, 126084, 126358, 126084, 126350]


@pytest.mark.parametrize("name", DISCRETE)
def test_a_runs_own_output_gets_its_familys_preset(tmp_path, family, name):
    write_tar(tmp_path / "in/a.tar", {"k.png": image_bytes(0, (48, 32), "PNG")})
    tokens = tokenize(tmp_path / "in", family(name).folder, view="exact")
    named = {f"{mark}_token": f"<{mark}>" for mark in ("boi", "eoi", "eof", "eol", "image_wrapper")}
    save_model(
        tmp_path / "text", named, ["<|extra_200|>"], vocab_size=2**18, image_token_offset=2**17
    )
    places = {"to": tmp_path / "packed", "text_tokenizer": tmp_path / "text"}
    pipeline.pack(tokens, length=64, layout="{image}", executor="inline", **places)
    (sample,), (sequence,) = pipeline.TokenDataset(tokens), pipeline.TokenDataset(places["to"])
    codes = sequence["input_ids"] - 2**17
    assert codes[codes >= 0].tolist() == sample["tokens"].flatten().tolist()
    recipe = json.loads((tmp_path / "packed/_meta/dataset.json").read_text())["recipe"]
    assert recipe["image_template"] == {"vqmodel": "dimoo"}.get(name, name)


def test_a_template_of_ones_own_is_part_of_the_recipe(tmp_path, pack):
    text = write_text_tokenizer(tmp_path / "text", ["<a>", "<row>", "<w2>"])
    template, grid = "<a>{rows}x<w{columns}>{codes+2000:<row>}{0}", np.array([[1, 2], [3, 4]])
    ids = pack("custom", grid, layout="{image}", image_template=template)
    tokenizer = Tokenizer.from_file(str(text / "tokenizer.json"))
    assert [tokenizer.id_to_token(token) or token for token in ids] == [
        *("<a>", "2", "x", "<w2>", 2001, 2002, "<row>", 2003, 2004, "<eos>")
    ]
    with pytest.raises(UsageError, match="pass --image-template '<a>"):
        pack("custom", grid, layout="{image}", image_template="{codes}")


@pytest.mark.parametrize(
    ("family", "template", "message"),
    [
        ("custom", "emu4", "neither a preset"),
        ("custom", "{codes}{codes}", "neither a preset"),
        ("custom", "{{codes}", "stray brace"),
        ("custom", "<nope>{codes}", "has no token <nope>"),
        ("custom", "{start_token}{codes}", "no token of tokenizer_config.json"),
        ("vqmodel", None, "has the id 126349"),
        ("emu3", None, r"no token <\|image start\|>"),
    ],
)
def test_a_template_that_the_model_cannot_spell_is_refused(
    tmp_path, pack, family, template, message
):
    write_text_tokenizer(tmp_path / "text")
    with pytest.raises(UsageError, match=message):
        pack(family, image_template=template)
