import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from pipeline import ImageTokenizer
from pipeline.tools.fit.kmeans import nearest, spherical_kmeans
from tests.support.checkpoints import noise_images, weights_path
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, write_tar


@pytest.fixture
def fit(corpus, tiny_model, tmp_path):
    def fit(*more, trunk=tiny_model, to=tmp_path / "fitted", input=corpus):
        options = "--trunk", trunk, "--input", input, "--to", to, "--view", "square:64"
        return shardtok_here("fit", *options, "--codes", 16, *more)

    return fit


def assert_features_are_siglips(fitted, siglip):
    image = Image.fromarray(noise_images([(siglip.config.image_size // 16,) * 2])[0])
    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] / 127.5 - 1
    with torch.no_grad():
        wanted = siglip.encoder(inputs_embeds=siglip.embeddings(pixels)).last_hidden_state[0]
    tokenizer = ImageTokenizer(fitted, "cpu")
    features = tokenizer.visual(*tokenizer.image_processor(image).values())
    assert (features - wanted).norm() / wanted.norm() < 2e-5


@pytest.mark.parametrize("whole", [True, False], ids=["both-towers", "vision-only"])
def test_a_siglip_trunk_keeps_its_features(fit, tmp_path, whole):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 32, "intermediate_size": 64}
    shape |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.SiglipConfig(vision_config=shape | {"image_size": 64}, text_config=shape)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.SiglipModel(config)
        (model if whole else model.vision_model).save_pretrained(tmp_path / "trunk")
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (tmp_path / "trunk" / "preprocessor_config.json").write_text(json.dumps(pixels))
    assert fit(trunk=tmp_path / "trunk").returncode == 0
    assert_features_are_siglips(tmp_path / "fitted", model.vision_model)


@pytest.mark.slow
def test_the_published_siglip_keeps_its_features(fit, siglip, tmp_path):
    from transformers import SiglipModel

    assert fit("--samples", 2, trunk=siglip).returncode == 0
    assert_features_are_siglips(
        tmp_path / "fitted", SiglipModel.from_pretrained(siglip).vision_model
    )


def test_the_result_tokenizes_and_says_whose_ids_they_are_not(fit, tmp_path):
    done = fit("--json")
    wanted = {"codes": 16, "codes_used": 16, "images": 24, "tokens": 24 * 16}
    assert {key: done.json[key] for key in wanted} == wanted
    note = (tmp_path / "fitted" / "image_tokenizer" / "README.md").read_text()
    assert "not LLaDA2.0-Uni's" in done.stderr and "not LLaDA2.0-Uni's" in note
    tokenizer = ImageTokenizer(tmp_path / "fitted")
    assert tokenizer.codebook_size == 16
    assert len(set(tokenizer.encode(Image.fromarray(noise_images([(8, 8)])[0])))) > 4


def test_the_seed_decides_the_bytes_and_a_tokenizer_is_not_replaced_unasked(fit, tmp_path):
    weights = weights_path(tmp_path / "fitted")
    fit()
    first = weights.read_bytes()
    refused = fit("--seed", 1)
    assert refused.returncode == 2 and "--overwrite" in refused.stderr
    assert weights.read_bytes() == first
    assert fit("--seed", 1, "--overwrite").returncode == 0 and weights.read_bytes() != first
    assert fit("--overwrite").returncode == 0 and weights.read_bytes() == first


def test_damage_in_the_corpus_is_passed_over_aloud(fit, tmp_path):
    write_tar(tmp_path / "in" / "0.tar", {"a.jpg": b"rust", "b.jpg": image_bytes()})
    (tmp_path / "in" / "1.tar").write_bytes(b"<html>")
    done = fit("--json", input=tmp_path / "in")
    assert done.json["images"] == 1 and "a.jpg" in done.stderr and "1.tar" in done.stderr


def test_a_trunk_of_another_architecture_is_named(fit, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "clip", "vision_config": {}}')
    done = fit(trunk=tmp_path)
    assert done.returncode == 2 and "of the type clip" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--codes", 1000], "too few for 1,000 codes"),
        (["--to", "s3://bucket/model"], "not on disk"),
        (["--to", "/dev/null/model"], "not a folder that you can write to"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(fit, tmp_path, arguments, cause):
    done = fit(*arguments)
    assert done.returncode == 2 and cause in done.stderr and not (tmp_path / "fitted").exists()


@pytest.mark.parametrize("seed", range(3))
def test_k_means_revives_codes_that_start_on_one_point(seed):
    """Like the patches of a white background, most points are the same."""
    points = F.normalize(torch.eye(8)[[0] * 200 + [*range(8)]] + 0.1, dim=1)
    centres = spherical_kmeans(points, 8, 20, seed, lambda _: None)
    cosines, owners = nearest(points, centres)
    assert len(owners.unique()) == 8 and cosines.min() > 0.999
