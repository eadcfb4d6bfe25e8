"""`plan`, `show` and `report` with every family of encoder."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.output.layout import Output
from pipeline.output.manifest import read_manifest
from pipeline.tokenize.encoders import decoder_for_output
from pipeline.tools.token_map import grid_map
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, write_tar
from tests.support.families import DISCRETE, NAMES, edited_weights
from tests.support.operating import job_for, tokenize
from tests.support.showing import show

WITHOUT_DECODER = "glm-image", "emu3.5", "chameleon"


@pytest.fixture
def corpus(tmp_path):
    return write_tar(tmp_path / "in/a.tar", {"k.png": image_bytes(0, (64, 32), "PNG")}).parent


def report(output, *flags):
    done = shardtok_here("report", output, "--html", output.parent / "page.html", *flags)
    assert done.returncode == 0, done.stderr
    return (output.parent / "page.html").read_text(), done.stderr


@pytest.mark.parametrize("name", NAMES)
def test_each_family_is_planned_shown_and_reported(family, corpus, tmp_path, name):
    model, kind = family(name).folder, "tokens" if name in DISCRETE else "latents"
    estimate = pipeline.plan(job_for(corpus, model, view="exact")).estimate
    output = tokenize(corpus, model, view="exact")
    members = read_tar(output / "a.tar")
    stored = np.load(io.BytesIO(members[f"k.{kind}.npy"]))
    assert estimate["tokens"] == stored.shape[-2] * stored.shape[-1]
    assert estimate["output_bytes"] == sum(512 + len(d) + -len(d) % 512 for d in members.values())
    assert estimate["gpu_hours"] > 0

    shown = show(output, "k", "--png", tmp_path / "k.png", "--json").json
    assert [(g["name"], g["shape"]) for g in shown["grids"]] == [(kind, list(stored.shape))]
    sheet, (page, warnings) = Image.open(tmp_path / "k.png"), report(output)
    assert (warnings, "Codebook" in page) == ("", name in DISCRETE)
    assert ("Its reconstruction" in page) == (name not in WITHOUT_DECODER)
    pictures = [grid_map(stored)]
    if name not in WITHOUT_DECODER:
        decode = decoder_for_output("", read_manifest(Output.at(str(output))))
        pictures.insert(0, Image.fromarray(decode(stored)))
    for place, picture in enumerate(pictures, 1):
        drawn = sheet.crop((16 + 272 * place, 42, 272 + 272 * place, 170))
        assert drawn.tobytes() == picture.resize((256, 128), Image.Resampling.NEAREST).tobytes()


def test_plan_takes_a_familys_own_view_and_precision(family, corpus):
    model = family("janus").folder
    estimate = pipeline.plan(job_for(corpus, model)).estimate
    assert estimate["rate_source"].endswith("in fp32")
    assert estimate["tokens"] == pipeline.run(job_for(corpus, model)).tokens


def test_a_decoder_that_has_moved_is_named_or_done_without(family, corpus, tmp_path):
    model = shutil.copytree(family("AutoencoderKL").folder, tmp_path / "model")
    output = tokenize(corpus, model, view="exact", latents="mean")
    assert "The means range from" in show(output, "k").stdout
    moved = model.rename(tmp_path / "moved")
    page, warnings = report(output)
    assert "No reconstruction is drawn" in warnings and "Its reconstruction" not in page
    assert report(output, "--no-reconstruct")[1] == ""
    assert "Its reconstruction" in report(output, "--model", moved)[0]
    with edited_weights(moved / "vae") as tensors:
        tensors["encoder.conv_in.weight"] *= 2
    refused = show(output, "k", "--png", tmp_path / "k.png", "--model", moved, status=2)
    assert "is not the model that wrote" in refused.stderr
