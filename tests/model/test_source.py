import hashlib
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.errors import UsageError
from pipeline.model.generate import generate_checkpoint
from pipeline.model.llada.engine import Engine
from pipeline.model.source import locate_model
from pipeline.storage import Storage
from tests.support.checkpoints import (
    edited_json,
    edited_tensors,
    engine_for,
    flat,
    noise_images,
    weights_path,
)

FC1 = "model.visual.blocks.1.mlp.fc1.weight"


def ids_of(model):
    return flat(engine_for(model).encode_pixels(noise_images()).ids).tolist()


def assert_refused(model, match):
    """By the driver's check, and by a worker that loads without it."""
    source = locate_model(model)
    for attempt in source.check, partial(Engine, source, device="cpu"):
        with pytest.raises(UsageError, match=match):
            attempt()


def test_each_spelling_of_a_folder_is_the_same_model(model):
    sources = [locate_model(m) for m in (model, model / "image_tokenizer", f"file://{model}/")]
    assert len({(source.config, source.version, source.digest()) for source in sources}) == 1
    assert sources[0].digest() == hashlib.sha256(weights_path(model).read_bytes()).hexdigest()


def test_the_language_models_files_beside_the_folder_are_ignored(model, tiny_model):
    (model / "config.json").write_text('{"model_type": "llada2_moe"}')
    (model / "model.safetensors").write_bytes(b"not ours")
    assert ids_of(model) == ids_of(tiny_model)


def test_new_weights_have_a_new_version(model):
    before = locate_model(model).version
    assert locate_model(model).version == before
    generate_checkpoint(model, seed=1)
    assert locate_model(model).version != before


def test_locating_needs_no_weights(model):
    weights_path(model).unlink()
    assert locate_model(model).config.depth == 2
    assert_refused(model, "lacks its weights")


def test_with_an_index_only_the_files_that_matter_are_read(model, tiny_model):
    folder, tensors = model / "image_tokenizer", load_file(weights_path(tiny_model))
    weights_path(model).unlink()
    homes = {key: f"{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({key: tensors[key] for key in homes if homes[key] == file}, folder / file)
    homes["model.language_model.norm.weight"] = "absent.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    source = locate_model(model)
    source.check()
    Engine(source, device="cpu", digest=source.digest())
    assert ids_of(model) == ids_of(tiny_model)
    (folder / "1.safetensors").unlink()
    assert_refused(model, r"lacks 1\.safetensors")


def test_unused_tensors_may_be_absent_and_foreign_ones_present(model, tiny_model):
    with edited_tensors(model) as tensors:
        del tensors["model.vqmodel.post_quant_conv.weight"]
        tensors["lm_head.weight"] = torch.zeros(3, dtype=torch.int64)
    assert ids_of(model) == ids_of(tiny_model)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda tensors: tensors.pop(FC1), f"lacks the tensor {FC1}"),
        (lambda tensors: tensors.update({FC1: torch.zeros(2, 3)}), rf"{FC1} of shape \[2, 3\]"),
        (lambda tensors: tensors.update({FC1: tensors[FC1].to(torch.int8)}), f"{FC1} as I8"),
    ],
)
def test_a_faulty_tensor_is_named(model, change, match):
    with edited_tensors(model) as tensors:
        change(tensors)
    assert_refused(model, match)


@pytest.mark.parametrize(
    ("key", "value", "match"),
    [("depth", 1, r"blocks\.1\."), ("attention_bias", False, r"attn\.(qkv|proj)\.bias")],
)
def test_a_tensor_that_the_configuration_has_no_place_for_is_named(model, key, value, match):
    with edited_json(model) as config:
        config["vision_config"][key] = value
    assert_refused(model, match)


def test_two_files_with_the_same_tensor_are_refused(model):
    shutil.copy(weights_path(model), weights_path(model).with_name("old.safetensors"))
    assert_refused(model, "twice")


@pytest.mark.parametrize(
    ("damage", "match"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: b"<html>Sign in</html>", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused(model, damage, match):
    weights_path(model).write_bytes(damage(weights_path(model).read_bytes()))
    assert_refused(model, match)


def test_nan_weights_are_named(model):
    with edited_tensors(model) as tensors:
        tensors[FC1][5, 5] = torch.nan
    with pytest.raises(UsageError, match=f"NaN or infinite values in {FC1}"):
        engine_for(model)


def test_missing_and_broken_json_is_named(model, tmp_path):
    with pytest.raises(UsageError, match="no model at"):
        locate_model(tmp_path / "absent")
    (model / "image_tokenizer" / "preprocessor_config.json").unlink()
    with pytest.raises(UsageError, match=r"has no preprocessor_config\.json"):
        locate_model(model)
    (model / "image_tokenizer" / "config.json").write_text("{")
    with pytest.raises(UsageError, match=r"config\.json of .* is not JSON"):
        locate_model(model)


def test_a_worker_refuses_other_weights_than_the_drivers(model):
    source = pickle.loads(pickle.dumps(locate_model(model)))
    digest = source.digest()
    generate_checkpoint(model, seed=1)
    with pytest.raises(UsageError, match=f"not {digest}"):
        Engine(source, digest=digest)
    shutil.rmtree(model)
    with pytest.raises(UsageError, match="cannot see"):
        Engine(source, digest=digest)


def test_a_model_on_s3_is_downloaded_once(s3, tiny_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level("INFO", "pipeline")
    for path in (tiny_model / "image_tokenizer").iterdir():
        Storage().put(f"{s3}/m/image_tokenizer/{path.name}", path.read_bytes())
    source = locate_model(f"{s3}/m")
    source.check()
    assert source.digest() == locate_model(tiny_model).digest()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ids_of, [f"{s3}/m"] * 3)) == [ids_of(tiny_model)] * 3
    assert caplog.text.count("Downloading") == 1


def test_a_model_loads_from_a_web_server(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    handler = partial(SimpleHTTPRequestHandler, directory=tiny_model)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            assert ids_of(f"http://127.0.0.1:{server.server_port}") == ids_of(tiny_model)
        finally:
            server.shutdown()
