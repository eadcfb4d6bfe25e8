import math
from dataclasses import replace

import pytest

from pipeline.errors import UsageError
from pipeline.model.config import CLIP_MEAN, CLIP_STD, Normalization, TokenizerConfig, parse_config

PUBLISHED = TokenizerConfig()


def parse(vision=(), quantizer=(), pixels=(), without=()):
    model, preprocessor = PUBLISHED.as_files().values()
    parts = model["vision_config"], model["vq_config"], preprocessor
    for part, changes in zip(parts, (vision, quantizer, pixels), strict=True):
        part.update(changes)
        for key in without:
            part.pop(key, None)
    return parse_config(model, preprocessor, "m")


def test_the_published_shapes_have_the_published_size():
    shapes = PUBLISHED.tensor_shapes()
    post_quant_conv = 1536 * 2048 + 1536
    assert len(shapes) + 2 == 488
    assert sum(map(math.prod, shapes.values())) + post_quant_conv == 1_199_457_280


def test_cost_is_the_published_cost_less_what_folding_saves():
    saved = 2 * (1536 * 2048 + (2048 - 1536) * 16384)
    for tokens, teraflop in (1024, 2.65), (2500, 7.39):
        assert (PUBLISHED.flops(tokens) + tokens * saved) / 1e12 == pytest.approx(
            teraflop, abs=0.005
        )


def test_keys_may_stand_at_the_top_level():
    model, pixels = PUBLISHED.as_files().values()
    assert parse_config(model["vision_config"] | model["vq_config"], pixels, "m") == PUBLISHED


def test_absent_keys_take_their_defaults():
    optional = ["in_channels", "attention_bias", "layer_norm_eps", "hidden_act", "rescale_factor"]
    optional += ["image_mean", "image_std", "spatial_merge_size", "merge_size", "do_normalize"]
    clip = Normalization(1 / 255, CLIP_MEAN, CLIP_STD)
    assert parse(without=optional) == replace(PUBLISHED, normalization=clip)


def test_steps_that_are_off_become_identities():
    config = parse(pixels={"do_rescale": False, "do_normalize": False})
    assert config.normalization == Normalization(1.0, (0, 0, 0), (1, 1, 1))


def test_the_description_is_the_same_however_a_value_is_spelled():
    assert parse(pixels={"image_mean": 0.5}, vision={"attention_bias": 1}).describe() == {
        "attention_bias": True,
        "depth": 40,
        "embed_dim": 2048,
        "hidden_act": "gelu",
        "hidden_size": 1536,
        "image_mean": [0.5, 0.5, 0.5],
        "image_size": 2048,
        "image_std": [0.5, 0.5, 0.5],
        "intermediate_size": 6144,
        "layer_norm_eps": 1e-6,
        "num_embeddings": 16384,
        "num_heads": 16,
        "patch_size": 16,
        "rescale_factor": 1 / 255,
    }


@pytest.mark.parametrize(
    "key", ["hidden_size", "depth", "patch_size", "image_size", "embed_dim", "latent_channels"]
)
def test_a_missing_size_is_named(key):
    with pytest.raises(UsageError, match=f"lacks {key}"):
        parse(without=[key])


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("vision", "hidden_act", "swiglu"),
        ("vision", "spatial_merge_size", 2),
        ("vision", "in_channels", 4),
        ("vision", "num_heads", 7),
        ("vision", "depth", "40"),
        ("vision", "depth", 0),
        ("vision", "patch_size", 14),
        ("vision", "layer_norm_eps", float("nan")),
        ("quantizer", "latent_channels", 8),
        ("pixels", "merge_size", 2),
        ("pixels", "temporal_patch_size", 2),
        ("pixels", "image_std", [0.5, 0, 0.5]),
        ("pixels", "image_mean", [0.5, 0.5]),
    ],
)
def test_an_unsupported_value_is_named(part, key, value):
    with pytest.raises(UsageError) as raised:
        parse(**{part: {key: value}})
    assert f"{key} = {value!r}" in str(raised.value)
