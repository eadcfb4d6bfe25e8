"""Every family through the real job, against its library's float32 result for each image alone."""

import io
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.errors import UsageError
from pipeline.execution.driver import execute
from pipeline.model.llada.spec import LladaSpec
from pipeline.model.source import locate_model
from pipeline.output.layout import Output
from pipeline.output.manifest import read_manifest
from pipeline.storage import Storage
from pipeline.tokenize.encoders import decoder_for_output
from pipeline.tokenize.task import tokenize_task
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, shard_bytes, tar_bytes, write_tar
from tests.support.families import DISCRETE, NAMES, VAES
from tests.support.faults import marked, visitors
from tests.support.operating import forge, job_for, tokenize

SIZES = [(64, 32), (32, 32), (32, 48), (64, 32), (32, 32), (64, 32)]
IMAGES = {f"{n}.png": image_bytes(n, size, "PNG") for n, size in enumerate(SIZES)}


@pytest.fixture
def mixed(tmp_path):
    return write_tar(tmp_path / "in/a.tar", IMAGES).parent


def pixels_of(name):
    return np.asarray(Image.open(io.BytesIO(IMAGES[name])))


def arrays(output):
    members = read_tar(output / "a.tar").items()
    return {name: np.load(io.BytesIO(data)) for name, data in members if name.endswith(".npy")}


def manifest_of(output):
    return read_manifest(Output.at(str(output)))


@pytest.mark.parametrize("name", NAMES)
def test_a_shard_of_mixed_shapes_gives_the_librarys_result(family, mixed, name):
    reference = family(name)
    output = tokenize(mixed, reference.folder, view="exact")
    stored, kind = arrays(output), "tokens" if name in DISCRETE else "latents"
    assert list(stored) == [f"{number}.{kind}.npy" for number in range(len(SIZES))]
    for image, found in zip(IMAGES, stored.values(), strict=True):
        wanted = reference.encode(pixels_of(image))
        if name in DISCRETE:
            assert found.tolist() == wanted.tolist() and len(np.unique(found)) > 1
        else:
            assert found.dtype == np.float16
            np.testing.assert_allclose(found, wanted, rtol=2**-11, atol=1e-5)
    manifest = manifest_of(output)
    assert manifest.recipe["model_config"]["family"] == ("vae" if name in VAES else name)
    checked = shardtok_here("verify", output, "--recompute", 2, "--json")
    assert (checked.returncode, checked.json["recompute"]["identical_samples"]) == (0, 2)
    decode = decoder_for_output(str(output), manifest)
    assert (decode is None) == (name in ("glm-image", "emu3.5", "chameleon"))
    if decode:
        assert decode(stored[f"0.{kind}.npy"]).shape == (32, 64, 3)


def test_the_mean_alone_is_stored_on_request_and_binds_the_output(family, mixed, tmp_path):
    model = family("AutoencoderKL").folder
    both = arrays(tokenize(mixed, model, view="exact", output=tmp_path / "both"))
    output = tokenize(mixed, model, view="exact", latents="mean")
    assert all(np.array_equal(mean, both[name][:1]) for name, mean in arrays(output).items())
    checked = shardtok_here("verify", output, "--recompute", 1)
    assert checked.returncode == 0 and "latent cells agree" in checked.stdout
    with pytest.raises(UsageError, match="pass --latents mean"):
        tokenize(mixed, model, view="exact")
    with pytest.raises(UsageError, match="--latents is for a VAE"):
        tokenize(mixed, family("janus").folder, latents="mean")


@pytest.mark.parametrize(
    ("change", "reason"), [(np.negative, "ids_differ"), (np.log, "not_finite")]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_verify_finds_wrong_latents(family, mixed, change, reason):
    def spoil(members):
        np.save(file := io.BytesIO(), change(np.load(io.BytesIO(members["0.latents.npy"]))))
        members["0.latents.npy"] = file.getvalue()

    output = tokenize(mixed, family("AutoencoderKL").folder, view="exact")
    forge(output, "a.tar", spoil)
    faults = shardtok_here("verify", output, "--recompute", 6, "--json").json["faults"]
    assert [fault["reason"] for fault in faults] == [reason]


def test_latents_that_the_input_has_already_never_replace_the_new_ones(family, tmp_path):
    shard = write_tar(tmp_path / "in/a.tar", {"0.latents.npy": b"old", **IMAGES})
    summary = pipeline.run(job_for(shard.parent, family("AutoencoderKL").folder, view="exact"))
    assert summary.reasons("skipped") == {"duplicate_key": 1}


@pytest.mark.parametrize(("name", "kind"), [("janus", "tokens"), ("AutoencoderKL", "latents")])
def test_reuse_select_and_remove_keep_a_familys_bytes(family, mixed, tmp_path, name, kind):
    model, fields = family(name).folder, [f"{number}.{kind}.npy" for number in range(len(SIZES))]
    output = tokenize(mixed, model, view="exact")
    stored = read_tar(output / "a.tar")

    def holds(folder, numbers):
        found = {key: data for key, data in read_tar(folder / "a.tar").items() if key in fields}
        return found == {fields[number]: stored[fields[number]] for number in numbers}

    again = job_for(mixed, model, view="exact", reuse=str(output), output=tmp_path / "again")
    assert pipeline.run(again).run["reused"] == 6 and holds(tmp_path / "again", range(6))
    pipeline.select(output, to=tmp_path / "wide", where="width > 32", executor="inline")
    assert holds(tmp_path / "wide", [0, 3, 5])
    (listed := tmp_path / "gone.txt").write_text("1\n")
    assert shardtok_here("remove", output, "--list", listed).returncode == 0
    assert holds(output, [0, 2, 3, 4, 5])


def test_the_export_for_llada_warns_of_another_familys_ids(family, mixed, tmp_path):
    output = tokenize(mixed, family("janus").folder, view="exact")
    flags = "--format", "llada-pt", "--to", tmp_path / "pt", "--executor", "inline"
    done = shardtok_here("export", output, *flags)
    assert done.returncode == 0 and "the encoder family janus" in done.stderr


def test_run_and_encode_take_the_familys_view_unless_one_is_given(family, mixed, tmp_path):
    model, file = family("glm-image").folder, tmp_path / "0.png"
    file.write_bytes(IMAGES["0.png"])
    output = tokenize(mixed, model)
    assert manifest_of(output).recipe["views"] == ["glm:128-256"]
    printed = shardtok_here("encode", file, "--model", model).json
    assert printed["token_ids"] == arrays(output)["0.tokens.npy"].ravel().tolist()
    with pytest.raises(UsageError, match="pass --view glm:128-256"):
        tokenize(mixed, model, view="native:800")


def test_encode_prints_latents(family, tmp_path):
    reference, file = family("AutoencoderKL"), tmp_path / "0.png"
    file.write_bytes(IMAGES["0.png"])
    printed = shardtok_here("encode", file, "--model", reference.folder, "--view", "exact").json
    assert printed["grid_thw"] == [1, 4, 8]
    np.testing.assert_allclose(printed["latents"], reference.encode(pixels_of("0.png")), atol=1e-3)


def test_an_output_that_took_glm_image_for_the_default_model_goes_on(family, mixed, tmp_path):
    model = tmp_path / "flat"
    model.mkdir()
    for file in family("glm-image").folder.glob("*/*"):
        (model / file.name).symlink_to(file)
    execute(tokenize_task(job_for(mixed, model), LladaSpec(locate_model(model))))
    summary = pipeline.run(job_for(mixed, model))
    assert (summary.exit_status, summary.shards["processed"]) == (0, 0)
    assert shardtok_here("verify", tmp_path / "tokens", "--recompute", 1).returncode == 0


def test_neither_a_driver_nor_the_default_job_imports_the_libraries(family, mixed, tiny_model):
    script = """
import json, sys, pipeline
from pipeline.tokenize.task import tokenize_task
corpus, default, *others = sys.argv[1:]
loaded = lambda *names: [name for name in names if name in sys.modules]
for model in others:
    tokenize_task(pipeline.Job(input=corpus, output=corpus + "-none", model=model))
in_driver = loaded("torch", "transformers", "diffusers")
pipeline.run(pipeline.Job(input=corpus, output=corpus + "-out", model=default, executor="inline"))
print(json.dumps([in_driver, loaded("torch", "transformers", "diffusers")]))
"""
    models = [family(name).folder for name in NAMES]
    command = [sys.executable, "-c", script, mixed, tiny_model, *models]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[], ["torch"]]


def test_a_family_runs_on_ray_from_s3_and_survives_a_kill(family, ray_address, s3, tmp_path):
    storage, gate, model = Storage(), tmp_path / "gate", family("emu3").folder
    storage.put(
        f"{s3}/in/a.tar", tar_bytes(IMAGES | {"4.png": marked(IMAGES["4.png"], "gate", gate)})
    )

    def kill(_progress):
        if visitors(gate) and not (gate / "open").exists():
            os.kill(visitors(gate)[0], signal.SIGKILL)
            (gate / "open").touch()

    options = {"input": f"{s3}/in", "model": model, "view": "exact", "cpus_per_worker": 2}
    summary = pipeline.run(pipeline.Job(**options, output=f"{s3}/out", address=ray_address), kill)
    assert (summary.exit_status, summary.samples["written"]) == (0, len(IMAGES))
    assert len(visitors(gate)) > 1
    pipeline.run(pipeline.Job(**options, output=tmp_path / "clean", executor="inline"))
    assert storage.read(f"{s3}/out/a.tar") == shard_bytes(tmp_path / "clean")["a.tar"]


def test_fused_reaches_the_engine(mixed, tiny_model, monkeypatch):
    fused = []
    monkeypatch.setattr("pipeline.model.llada.engine.fuse", fused.append)
    tokenize(mixed, tiny_model, view="exact", fused=True)
    assert len(fused) == 1
