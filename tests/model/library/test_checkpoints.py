import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from pipeline.errors import UsageError
from pipeline.model.families import locate_encoder
from tests.support.checkpoints import noise_images
from tests.support.families import edited_weights, encode_with
from tests.support.hub import stand_in_hub

IMAGES = noise_images([(2, 3)])
CONV = "encoder.conv_in.weight"


@pytest.fixture
def vae(family, tmp_path):
    return shutil.copytree(family("AutoencoderKL").folder / "vae", tmp_path / "vae")


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("name", ["emu3.5", "emu3", "chameleon", "janus"])
def test_a_tokenizer_that_is_saved_alone_gives_the_same_ids(family, tmp_path, name):
    family(name).model.save_pretrained(tmp_path)
    assert np.array_equal(encode_with(tmp_path, IMAGES).ids[0], family(name).encode(IMAGES[0]))


def test_only_the_tokenizers_files_are_fetched_and_only_by_a_worker(family, tmp_path):
    model = shutil.copytree(family("chameleon").folder, tmp_path / "model")
    index = json.loads((model / "model.safetensors.index.json").read_text())
    needed = {file for key, file in index["weight_map"].items() if "vqmodel" in key}
    index["weight_map"]["model.layers.9.weight"] = "language.safetensors"
    (model / "language.safetensors").write_bytes(b"tens of GB")
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    script = """
import sys
from pipeline.model.families import locate_encoder
spec = locate_encoder("org/name/nested")
print(spec.name, spec.digest(), spec.weights.files, locate_encoder(spec.name) == spec)
"""
    with stand_in_hub(tmp_path / "home") as hub:
        shutil.copytree(model, tmp_path / "repo/nested")
        commit = hub.publish("org/name", tmp_path / "repo")
        environment = os.environ | hub.environment
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=environment, text=True
        )
    digest, files = locate_encoder(str(model)).digest(), tuple(sorted(needed))
    assert printed == f"org/name/nested@{commit} {digest} {files} True\n"
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == []


def test_sizes_that_the_configuration_leaves_to_the_library_come_from_the_weights(family, tmp_path):
    model = shutil.copytree(family("emu3").folder, tmp_path / "model")
    edit_config(model, vq_config={"model_type": "emu3_vqgan"})
    spec = locate_encoder(str(model))
    assert (spec.patch_size, spec.codebook_size) == (8, 256)
    with pytest.raises(UsageError, match="lacks the tensor"):
        encode_with(model, IMAGES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(CONV), f"lacks the tensor {CONV}"),
        (lambda tensors: tensors.update({"encoder.x": torch.ones(1)}), "encoder.x, which has no"),
        (lambda tensors: tensors.update({CONV: torch.ones(16, 3, 1, 1)}), "not [16, 3, 3, 3]"),
        (lambda tensors: tensors[CONV].fill_(torch.nan), f"NaN or infinite values in {CONV}"),
    ],
)
def test_loading_is_strict(vae, change, message):
    with edited_weights(vae) as tensors:
        change(tensors)
    with pytest.raises(UsageError, match=re.escape(message)):
        encode_with(vae, IMAGES)


def test_the_old_names_of_attention_layers_are_read(vae):
    wanted = encode_with(vae, IMAGES).ids[0]
    names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    with edited_weights(vae) as tensors:
        for new, old in names.items():
            tensors |= {k.replace(new, old): tensors.pop(k) for k in list(tensors) if new in k}
    assert np.array_equal(encode_with(vae, IMAGES).ids[0], wanted)


def test_weights_that_are_not_the_drivers_are_refused(vae):
    with pytest.raises(UsageError, match="have the digest"):
        encode_with(vae, IMAGES, digest="0" * 64)


def test_pickled_weights_are_refused(vae):
    (vae / "diffusion_pytorch_model.safetensors").rename(vae / "diffusion_pytorch_model.bin")
    with pytest.raises(UsageError, match=r"\.bin file can run code"):
        locate_encoder(str(vae))


@pytest.mark.parametrize("settings", [{"scaling_factor": "x"}, {"down_block_types": ["No"]}])
def test_a_bad_setting_is_a_usage_error(vae, settings):
    edit_config(vae, **settings)
    with pytest.raises(UsageError, match=r"has (a )?settings? that"):
        encode_with(vae, IMAGES)


def test_a_configuration_cannot_name_code_to_fetch(family, tmp_path):
    family("emu3").model.save_pretrained(tmp_path)
    edit_config(tmp_path, attn_implementation="org/kernel", auto_map={"AutoModel": "their.Model"})
    assert np.array_equal(encode_with(tmp_path, IMAGES).ids[0], family("emu3").encode(IMAGES[0]))


@pytest.mark.parametrize("config", [{"model_type": "Emu3p5VisionVQ"}, {"_class_name": []}, {}])
def test_an_unknown_checkpoint_gets_the_families_and_the_way_round(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=r"no known family.*Janus.*AutoencoderDC.*--encoder"):
        locate_encoder(str(tmp_path))


def test_a_missing_library_is_named_by_the_driver(vae, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(UsageError, match=r"needs diffusers.*\[encoders\]"):
        locate_encoder(str(vae)).digest()
