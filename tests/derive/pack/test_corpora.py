"""Files that `datasets` wrote in the public corpora's schemas go from Parquet to sequences."""

import io

import datasets
import pytest
from PIL import Image
from transformers import PreTrainedTokenizerFast

import pipeline
from pipeline.shards.fields import read_npy
from tests.support.corpus import image_bytes, read_tar, write_tar
from tests.support.packing import packed_samples, unpack, write_chat_tokenizer

PICTURES = [image_bytes(n, size, "PNG") for n, size in enumerate([(64, 32), (32, 48), (16, 16)])]
A, B, C = ({"bytes": data, "path": None} for data in PICTURES)
IMAGE, IMAGES = datasets.Image(), datasets.List(datasets.Image())


def pages(*pictures):
    first, *rest = (Image.open(io.BytesIO(picture["bytes"])) for picture in pictures)
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
    return {"bytes": file.getvalue(), "path": None}


def llava(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


def message(role, *parts):
    typed = [{"type": "text" if part else "image", "text": part} for part in parts]
    return {"role": role, "content": typed}


# For each corpus: its columns, its image column, the option, and what each row must give back.
# There, {0} is the grid of picture A, and a list is the texts of alternating turns.
CORPORA = {
    "llava": (
        {
            "image": [A, None],
            "conversations": [llava("<image>\nWho?", "Me.", "Sure?", "Yes."), llava("Hi", "Ho")],
        },
        {"image": IMAGE},
        {"chat": "json.conversations"},
        [["{0}\nWho?", "Me.", "Sure?", "Yes."], ["Hi", "Ho"]],
    ),
    "cauldron": (
        {
            "images": [[A, B], [C]],
            "texts": [
                [{"user": "Same?", "assistant": "No.", "source": "x"}] * 2,
                [{"user": "What?", "assistant": "A dot.", "source": "y"}],
            ],
        },
        {"images": IMAGES},
        {"chat": "json.texts"},
        [["{0}{1}Same?", "No.", "Same?", "No."], ["{2}What?", "A dot."]],
    ),
    "messages": (
        {
            "images": [[B, C]],
            "messages": [[message("user", "Edit ", None, "."), message("assistant", None)]],
        },
        {"images": IMAGES},
        {"chat": "json.messages"},
        [["Edit {1}.", "{2}"]],
    ),
    "mixed messages": (
        {
            "images": [[A]],
            "messages": [[message("user", None, "Who?"), {"role": "assistant", "content": "Me."}]],
        },
        {"images": IMAGES},
        {"chat": "json.messages"},
        [["{0}Who?", "Me."]],
    ),
    "obelics": (
        {
            "images": [[A, None, B, C, None], [None]],
            "texts": [[None, "One", None, None, "Two"], ["Alone"]],
        },
        {"images": IMAGES},
        {"interleave": "json.texts,json.images"},
        ["{0}One{1}{2}Two", "Alone"],
    ),
    "mint": (
        {
            "tiff": [pages(C, A)],
            "texts": [["One", None, "Two", None]],
            "images": [[None, "p0", None, "p1"]],
        },
        {"tiff": IMAGE},
        {"interleave": "json.texts,json.images"},
        ["One{2}Two{0}"],
    ),
}


def tokenize(source, output, model, **options):
    job = pipeline.Job(
        input=source,
        output=output,
        model=model,
        view="exact",
        executor="inline",
        **options,
    )
    assert pipeline.run(job).samples["skipped"] == 0


@pytest.fixture(scope="module")
def grids(tmp_path_factory, tiny_model):
    """Of the same pictures in a tar."""
    folder = tmp_path_factory.mktemp("twins")
    write_tar(folder / "in/a.tar", {f"{n}.png": data for n, data in enumerate(PICTURES)})
    tokenize(folder / "in", folder / "out", tiny_model)
    members = read_tar(folder / "out/a.tar")
    return [read_npy(members[f"{n}.tokens.npy"]).tolist() for n in range(len(PICTURES))]


@pytest.mark.parametrize("name", CORPORA)
def test_unpacking_gives_back_every_turn_and_grid(tmp_path, tiny_model, grids, name):
    columns, images, option, expected = CORPORA[name]
    corpus = datasets.Dataset.from_dict(columns, on_mixed_types="use_json")
    corpus.cast(datasets.Features(corpus.features | images)).to_parquet(tmp_path / "train.parquet")
    whole = {"keep_text_only": True, "pages": "all" if name == "mint" else "first"}
    tokenize(tmp_path / "train.parquet", tmp_path / "tokens", tiny_model, **whole)
    text = write_chat_tokenizer(tmp_path / "text")
    places = {"to": tmp_path / "packed", "text_tokenizer": text}
    result = pipeline.pack(tmp_path / "tokens", length=256, executor="inline", **places, **option)

    def rendered(turns):
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)
        ]
        tokenizer = PreTrainedTokenizerFast.from_pretrained(text)
        return tokenizer.apply_chat_template(messages, tokenize=False)

    found = sorted(packed_samples(result.output).items())
    assert ["".join(map(str, unpack(ids, text))) for _, (ids, _) in found] == [
        (rendered(each) if "chat" in option else each).format(*grids) for each in expected
    ]
    assert result.unused_images == 0
