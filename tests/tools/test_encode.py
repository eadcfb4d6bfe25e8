import io
import json

import numpy as np
import pytest

from pipeline import Job, run
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, write_tar


@pytest.fixture
def encode(tiny_model):
    return lambda *arguments: shardtok_here("encode", "--model", tiny_model, *arguments)


@pytest.fixture
def photo(tmp_path):
    path = tmp_path / "a photo [1].jpg"
    path.write_bytes(image_bytes(size=(200, 150)))
    return path


def test_it_prints_the_references_ids(shared):
    golden = json.loads((shared / "golden" / "tiny_tokens.json").read_text())
    paths = [shared / "golden" / "images" / name for name in golden]
    options = "--model", shared / "golden" / "tiny", "--view", "exact", "--precision", "fp32"
    done = shardtok_here("encode", *paths, *options)
    keys = "grid_thw", "image_size", "token_ids"
    assert done.returncode == 0 and done.json_lines == [
        {"image": str(path), **{key: wanted[key] for key in keys}}
        for path, wanted in zip(paths, golden.values(), strict=True)
    ]


def test_it_gives_the_ids_of_a_run(encode, photo, tiny_model, tmp_path):
    shard = write_tar(tmp_path / "in" / "0.tar", {"a.jpg": photo.read_bytes()})
    places = {"input": str(shard), "output": str(tmp_path / "out"), "model": str(tiny_model)}
    run(Job(**places, executor="inline"))
    ids = np.load(io.BytesIO(read_tar(tmp_path / "out" / "0.tar")["a.tokens.npy"]))
    (line,) = encode(photo).json_lines
    assert (line["grid_thw"], line["token_ids"]) == ([1, *ids.shape], ids.ravel().tolist())
    assert line["image_size"] == [192, 160]


def test_an_unreadable_image_is_named_and_the_others_are_encoded(encode, photo, tmp_path):
    cut = tmp_path / "cut.jpg"
    cut.write_bytes(photo.read_bytes()[:-900])
    done = encode(cut, photo)
    assert (done.returncode, [line["image"] for line in done.json_lines]) == (1, [str(photo)])
    assert "cut.jpg" in done.stderr and "truncated_image" in done.stderr
    assert encode(cut, "--allow-truncated").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--max-member-mb", "0.001"], "--max-member-mb"),
        (["--max-megapixels", "0.01"], "--max-megapixels"),
        (["--max-megapixels", "inf"], "finite"),
        (["--aspect-limit", "1.1"], "--aspect-limit"),
        (["--view", "exact"], "multiples of 16"),
        (["--view", "round:64"], "unknown rule"),
        (["--precision", "fp8"], "fp8"),
        (["--model", "/absent"], "no model at /absent"),
        (["absent.png"], "absent.png is not a file"),
    ],
)
def test_when_nothing_can_be_encoded_it_exits_2_with_the_cause(encode, photo, arguments, cause):
    done = encode(photo, *arguments)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
