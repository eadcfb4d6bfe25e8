import io
import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image, ImageOps

import pipeline
from pipeline.model.config import TokenizerConfig
from pipeline.tools.plan import checksums
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, sample_members, write_tar
from tests.support.operating import job_for, snapshot, tokenize

FATES = "samples", "skipped", "filtered", "removed"


@pytest.fixture
def plan(corpus, tiny_model):
    def plan(*more, model=tiny_model):
        output = corpus.with_name("tokens")
        return shardtok_here("plan", "--input", corpus, "--output", output, "--model", model, *more)

    return plan


def noise(format, size, **options):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "options",
    [{}, {"view": ["a=square:64", "b=bucket:128"], "min_side": 100, "drop": "json"}],
)
def test_a_small_corpus_is_foretold_exactly(plan, corpus, tiny_model, options):
    members = {f"{kind}.{kind}": noise(kind, (90, 170)) for kind in ("png", "webp", "gif", "avif")}
    members |= {
        "late_size.jpg": noise("JPEG", (130, 200), icc_profile=bytes(200_000)),
        "last_directory.tif": noise("TIFF", (200, 120), compression="tiff_lzw"),
        "x" * 150 + ".left.jpg": image_bytes(),
        "x" * 150 + ".right.jpg": image_bytes(),
        "junk.jpg": b"junk",
        "text.txt": b"no image",
    }
    for suffix in ("", ".gz", ".xz"):
        write_tar(corpus / f"mixed{suffix[1:]}.tar{suffix}", members, f"w:{suffix[1:]}")
    flags = [
        f"--{key.replace('_', '-')}={each}"
        for key, value in options.items()
        for each in (value if isinstance(value, list) else [value])
    ]
    before = snapshot(corpus.parent)
    planned = plan("--json", *flags).json
    assert snapshot(corpus.parent) == before
    assert planned["shards"] == {"total": 7, "done": 0, "failed": 0, "pending": 7, "processed": 0}

    output = tokenize(corpus, tiny_model, **options)
    estimate, truth = planned["estimate"], shardtok_here("status", output, "--json").json
    assert estimate["tokens"] == truth["tokens"]
    assert [estimate[n] for n in FATES] == [*truth["samples"].values()]
    written = sum(path.stat().st_size for path in output.glob("*.tar"))
    assert 0 <= written - estimate["output_bytes"] < 7 * 12_000  # each tar's closing record


def test_each_shard_to_do_has_its_reason(plan, corpus, tiny_model):
    (corpus / "page.tar").write_text("<html>")
    output = tokenize(corpus, tiny_model)
    write_tar(corpus / "00000.tar", sample_members(9, 1))
    write_tar(corpus / "late.tar", sample_members(8, 2))
    (output / "00001.tar").unlink()
    (corpus / "00002.tar").touch()
    before, done = snapshot(output), plan("--json")
    why = {"00000.tar": "changed", "00001.tar": "missing", "late.tar": "new", "page.tar": "failed"}
    assert (done.returncode, done.json["todo"]) == (0, why)
    assert done.json["estimate"]["samples"] == 1 + 6 + 2
    assert "cannot be read, such as page.tar" in done.stderr
    assert done.json["unsure"] == []
    assert "1 changed: 00000.tar" in plan().stdout
    assert snapshot(output) == before


def rewrite(shard, **members):
    write_tar(shard, read_tar(shard) | members)


def test_an_input_that_changed_at_equal_size_has_its_cost(plan, corpus, tiny_model, monkeypatch):
    tokenize(corpus, tiny_model)
    shard = corpus / "00001.tar"
    size, (name, image) = shard.stat().st_size, min(read_tar(shard).items())
    rewrite(shard, **{name: image.replace(b"JFIF\0\1\1", b"JFIF\0\1\2")})
    assert shard.stat().st_size == size
    hashed = plan("--json").json
    assert (hashed["todo"], hashed["unsure"]) == ({"00001.tar": "changed"}, [])
    assert hashed["estimate"]["reused"] == 5
    assert hashed["estimate"]["gpu_hours"] == hashed["estimate"]["max_gpu_hours"] > 0

    monkeypatch.setattr(checksums, "MOST_BYTES", size - 1)
    unread = plan("--json", "--tokens-per-second=1", "--gpu-price=2").json
    hours = hashed["estimate"]["tokens"] / 3600
    assert (unread["todo"], unread["unsure"]) == ({}, ["00001.tar"])
    assert unread["estimate"]["max_cost"] == pytest.approx(2 * hours)
    text = plan().stdout
    assert "1 input may have changed: 00001.tar" in text and "nothing" not in text


def test_a_renamed_input_costs_nothing(plan, corpus, tiny_model, monkeypatch):
    tokenize(corpus, tiny_model)
    (corpus / "00001.tar").rename(corpus / "renamed.tar")
    planned = plan("--json").json
    assert (planned["todo"], planned["restored"]) == ({}, ["renamed.tar"])
    monkeypatch.setattr(checksums, "MOST_BYTES", 0)
    done = plan("--json")
    assert done.json["todo"] == {"renamed.tar": "new"} and "were done before" in done.stderr


def test_with_nothing_to_do_nothing_is_estimated(plan, corpus, tiny_model):
    tokenize(corpus, tiny_model)
    estimate = plan("--json", "--gpu-price", 2).json["estimate"]
    assert (estimate["tokens"], estimate["cost"], estimate["samples_read"]) == (0, 0, 0)
    assert "nothing" in plan().stdout


def test_the_published_configuration_needs_no_weights_and_gets_a_paper_rate(plan, tmp_path):
    (model := tmp_path / "configuration").mkdir()
    for name, content in TokenizerConfig().as_files().items():
        (model / name).write_text(json.dumps(content))
    estimate = plan("--json", "--view=square:512", "--gpu-price=3", model=model).json["estimate"]
    assert estimate["tokens"] == 24 * 1024
    assert estimate["gpu_hours"] * 3600 == pytest.approx(24 * 2.65e12 / (0.4 * 989e12), rel=0.01)
    assert estimate["cost"] == pytest.approx(3 * estimate["gpu_hours"])
    assert estimate["rate_source"].startswith("assumed, not measured")


def test_after_a_trial_the_rate_is_the_measured_one(plan, corpus, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    status = shardtok_here("status", tokenize(corpus, model, limit=2), "--json").json
    done = plan("--json")
    (device,) = status["settings"]["device"]
    source = done.json["estimate"]["rate_source"]
    assert source == f"measured on 2 shards of this output, on {device} in fp32"
    assert "--model is not the file" in done.stderr
    assert plan(model=model).stderr == ""


@pytest.mark.parametrize(("view", "warns"), [("bucket:512", True), ("native:800", False)])
def test_it_warns_when_many_images_would_be_enlarged(plan, view, warns):
    done = plan("--view", view, "--json")
    assert ("100% of the images would be enlarged" in done.stderr) == warns
    assert done.json["estimate"]["enlarged_share"] == warns


def test_what_would_stop_the_run_stops_the_plan(plan, corpus, tiny_model):
    tokenize(corpus, tiny_model, limit=1)
    done = plan("--view", "square:64")
    assert (done.returncode, "was written with view native:800" in done.stderr) == (2, True)
    assert [plan("--gpu-price", price).returncode for price in ("nan", "-1")] == [2, 2]


def test_a_corpus_is_priced_without_an_output(plan, corpus, tiny_model):
    bare = "plan", "--input", corpus, "--model", tiny_model
    planned = shardtok_here(*bare, "--json").json
    assert planned == {**plan("--json").json, "output": None}
    assert shardtok_here(*bare).stdout.startswith("to do     4 shards")


def test_the_function_gives_the_commands_keys_as_attributes(plan, corpus, tiny_model):
    tokenize(corpus, tiny_model, limit=1)
    result = pipeline.plan(job_for(corpus, tiny_model), gpu="L4", gpu_price=2)
    printed = plan("--json", "--gpu=L4", "--gpu-price=2").json
    assert {key: getattr(result, key) for key in printed} == printed == asdict(result)
    assert (result.shards["done"], result.estimate["samples"]) == (1, 18)
    with pytest.raises(pipeline.ShardtokError, match=r"not one of .*L40S.*--tflops"):
        pipeline.plan(job_for(corpus, tiny_model), gpu="Voodoo")


def test_a_named_gpu_or_a_given_rate_wins_over_a_trial(plan, corpus, tiny_model):
    def estimate(*flags):
        return plan("--json", *flags).json["estimate"]

    def hours(*flags):
        return estimate(*flags)["gpu_hours"]

    tokenize(corpus, tiny_model, limit=1)
    h100 = hours("--gpu", "NVIDIA H100 80GB HBM3")
    assert hours("--gpu", "l40s") / h100 == pytest.approx(2.73, abs=0.01)
    assert hours("--gpu", "NVIDIA H100 PCIe") / h100 == pytest.approx(989 / 756)
    assert hours("--gpu=H100", "--precision=fp32") / h100 == pytest.approx(989 / 67)
    assert hours("--tflops", 0.4 * 989) == pytest.approx(h100)
    given = estimate("--tokens-per-second", 10)
    assert given["gpu_hours"] == pytest.approx(given["tokens"] / 36_000)
    assert estimate("--gpu=T4")["rate_source"].startswith("assumed, not measured")
    assert plan("--gpu=T4", "--tflops=1").returncode == 2


@pytest.mark.parametrize(("mode", "share"), [("border", 0.375), ("center_crop", 0), ("no", 0)])
def test_it_warns_of_white_borders_and_not_of_other_squares(plan, corpus, mode, share):
    members = {}
    for key, size in enumerate([(400, 200), (300, 400)]):
        image, file = Image.open(io.BytesIO(image_bytes(key, size))), io.BytesIO()
        resized = {
            "border": ImageOps.pad(image, (256, 256), color="white"),
            "center_crop": ImageOps.fit(image, (256, 256)),
            "no": image,
        }
        resized[mode].save(file, "JPEG", quality=95)
        sizes = {"original_width": size[0], "original_height": size[1]}
        members |= {f"{key}.jpg": file.getvalue(), f"{key}.json": json.dumps(sizes).encode()}
    shutil.rmtree(corpus)
    write_tar(corpus / "00000.tar", members)
    done = plan("--json")
    assert done.json["estimate"]["border_share"] == share
    assert ("38% of the images' area is white border" in done.stderr) == bool(share)


def test_a_shard_name_need_not_be_utf8(plan, corpus):
    write_tar(corpus / "caf\udce9.tar", sample_members(7, 2))
    assert plan("--json").json["estimate"]["samples"] == 26
    assert plan("--exclude", "0*").stdout.count("1 new: caf\\udce9.tar") == 1
