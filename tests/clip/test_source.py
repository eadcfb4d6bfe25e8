import os
import pickle
import shutil
import subprocess
import sys

import open_clip
import pytest
from numpy.testing import assert_allclose

from pipeline.clip import registry
from pipeline.clip.loading import load_clip
from pipeline.clip.source import locate_clip
from pipeline.errors import UsageError
from tests.support.clip import TEXTS, edit_json, pictures

LOCATE = """
import pickle, sys
from pipeline.clip.source import locate_clip
from pipeline.errors import UsageError

def attempt(name):
    try:
        source = locate_clip(name)
        return source, source.digest(), {**source.network.fetch(), **source.tokenizer.fetch()}
    except UsageError as error:
        return str(error)

found = [attempt(name) for name in sys.argv[1:]]
assert "torch" not in sys.modules
sys.stdout.buffer.write(pickle.dumps(found))
"""


def locate_on(hub, *names, **variables):
    """For each name its source, digest and files, or its error, from a process without torch."""
    environment = {**os.environ, **hub.environment, **variables}
    done = subprocess.run(
        [sys.executable, "-c", LOCATE, *names], env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def test_the_hub_takes_a_revision_a_subfolder_a_token_and_offline_mode(
    hub, tiny_clip, tiny_siglip, tiny_open_clip, tmp_path
):
    shutil.copytree(tiny_open_clip, shutil.copytree(tiny_clip, tmp_path / "repo") / "small/v1")
    commit, _ = (
        hub.publish("lab/clip", tmp_path / "repo"),
        hub.publish("lab/clip", tiny_siglip, "old"),
    )
    hub.private["lab/clip"] = True
    names = "lab/clip", "lab/clip@old", f"hf-hub:lab/clip/small/v1@{commit}"
    want = [locate_clip(folder).digest() for folder in (tiny_clip, tiny_siglip, tiny_open_clip)]

    assert "needs HF_TOKEN" in locate_on(hub, "lab/clip", HF_TOKEN="")[0]
    online = locate_on(hub, *names)
    hub.revisions.clear()
    offline = locate_on(hub, *names, HF_HUB_OFFLINE="1")

    assert [digest for _, digest, _ in online] == [digest for _, digest, _ in offline] == want
    assert online[0][0].name == f"lab/clip@{commit}"


@pytest.mark.slow
def test_an_open_clip_name_brings_its_tags_settings_and_its_tokenizer(hub, tiny_siglip, tmp_path):
    (tmp_path / "repo").mkdir()
    for name in "open_clip_model.safetensors", "open_clip_pytorch_model.bin":
        (tmp_path / "repo" / name).write_bytes(b"weights")
    for name, tag in ("ViT-B-32", "openai"), ("ViT-B-16-SigLIP-256", "webli"):
        hub.publish(
            open_clip.get_pretrained_cfg(name, tag)["hf_hub"].rstrip("/"), tmp_path / "repo"
        )
    hub.publish("timm/ViT-B-16-SigLIP", tiny_siglip)

    (openai, _, files), (siglip, _, _) = locate_on(hub, "ViT-B-32:openai", "ViT-B-16-SigLIP-256")

    assert list(files) == ["open_clip_model.safetensors"]
    assert openai.config["model_cfg"] == open_clip.get_model_config("ViT-B-32-quickgelu")
    assert siglip.config["preprocess_cfg"]["resize_mode"] == "squash"
    assert siglip.tokenizer.folder.name.startswith("timm/ViT-B-16-SigLIP@")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ViT-B-32", "Write ViT-B-32:TAG, with one of openai, "),
        ("ViT-B-32:nobody", "Write ViT-B-32:TAG"),
        ("ViT-B32:openai", "Did you mean ViT-B-32"),
    ],
)
def test_an_open_clip_name_never_gives_random_weights(name, message):
    with pytest.raises(UsageError, match=message):
        registry.look_up(name)


def test_the_digest_follows_all_that_decides_scores_and_nothing_else(tiny_siglip, copy):
    original, folder = locate_clip(tiny_siglip), copy(tiny_siglip)
    (folder / "README.md").write_text("notes")
    assert locate_clip(folder).digest() == original.digest()

    seen = [locate_clip(folder)]
    digests = {original.digest()}
    for name in "model.safetensors", "config.json", "preprocessor_config.json", "tokenizer.json":
        with open(folder / name, "ab") as file:
            file.write(b" ")
        seen.append(locate_clip(folder))
        digests.add(seen[-1].digest())
    assert len(digests) == len({source.version for source in seen}) == 5


def test_weights_in_several_files_load(tiny_siglip, copy):
    from transformers import SiglipModel

    folder = copy(tiny_siglip)
    (folder / "model.safetensors").unlink()
    SiglipModel.from_pretrained(tiny_siglip).save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_allclose(load_clip(folder).embed_texts(TEXTS), load_clip(tiny_siglip).embed_texts(TEXTS))


def test_open_clip_weights_may_be_a_pickle(tiny_open_clip, copy):
    import torch
    from safetensors.torch import load_file

    weights = copy(tiny_open_clip) / "open_clip_model.safetensors"
    torch.save(load_file(weights), weights.with_name("open_clip_pytorch_model.bin"))
    weights.unlink()
    got, want = (load_clip(f).embed_images(pictures()) for f in (weights.parent, tiny_open_clip))
    assert_allclose(got, want)


def test_a_prefix_chooses_open_clip_where_both_layouts_lie(tiny_clip, tiny_open_clip, copy):
    folder = shutil.copytree(tiny_open_clip, copy(tiny_clip), dirs_exist_ok=True)
    kinds = locate_clip(folder).kind, locate_clip(f"local-dir:{folder}").kind
    assert kinds == ("transformers", "open_clip")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("tiny_siglip", "model.safetensors"),
        ("tiny_siglip", "preprocessor_config.json"),
        ("tiny_siglip", "tokenizer.json"),
        ("tiny_open_clip", "open_clip_model.safetensors"),
        ("tiny_export", "openvino_text.bin"),
        ("tiny_export", "tokenizer.json"),
    ],
)
def test_a_missing_file_is_named_before_anything_loads(name, file, request, copy):
    folder = copy(request.getfixturevalue(name))
    (folder / file).unlink()
    with pytest.raises(UsageError, match=f"has no {file}"):
        locate_clip(folder)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "siglip_vision_model"}, "both of its towers"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "remote code"),
        (
            "tokenizer_config.json",
            {"auto_map": {"AutoTokenizer": ["own.Words", None]}},
            "remote code",
        ),
        ("preprocessor_config.json", {"auto_map": {"AutoImageProcessor": "own.P"}}, "remote code"),
    ],
)
def test_other_kinds_of_model_and_remote_code_are_refused(tiny_siglip, copy, file, change, message):
    folder = copy(tiny_siglip)
    edit_json(folder / file, lambda config: config.update(change))
    with pytest.raises(UsageError, match=message):
        locate_clip(folder)


def test_remote_code_is_refused_in_an_open_clip_text_tower(tiny_open_clip, copy):
    folder = copy(tiny_open_clip)
    (folder / "tower").mkdir()
    (folder / "tower/config.json").write_text('{"auto_map": {"AutoConfig": "own.Config"}}')
    edit_json(
        folder / "open_clip_config.json",
        lambda config: config["model_cfg"]["text_cfg"].update(hf_model_name=str(folder / "tower")),
    )
    with pytest.raises(UsageError, match="remote code"):
        load_clip(folder)


@pytest.mark.parametrize(("module", "extra"), [("open_clip", "clip"), ("nncf", "openvino")])
def test_a_missing_extra_is_named(tiny_export, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=f"needs {module}.* {extra} extra"):
        locate_clip(tiny_export)
