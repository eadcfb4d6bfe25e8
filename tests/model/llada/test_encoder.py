import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.baseline import Baseline
from pipeline import ImageTokenizer
from pipeline.model.config import ACTIVATIONS, CLIP_MEAN, CLIP_STD, Normalization
from pipeline.model.generate import TINY, generate_checkpoint
from pipeline.model.llada.encoder import Encoder, PositionTables
from tests.support.checkpoints import (
    MIXED_GRIDS,
    REFERENCE_MODEL,
    engine_for,
    flat,
    noise_images,
    reference_case,
)

WIDE = {"hidden_size": 512, "num_heads": 4, "intermediate_size": 512, "attention_bias": False}
SHAPES = [{"hidden_act": name} for name in ACTIVATIONS] + [
    {"attention_bias": False, "layer_norm_eps": 0.01, "dtype": torch.float32},
    {
        "patch_size": 14,
        "image_size": 100,
        "normalization": Normalization(0.01, CLIP_MEAN, CLIP_STD),
    },
    # Wide enough for oneDNN, where the CPU has it.
    *({**WIDE, "hidden_act": name} for name in ("gelu", "gelu_new", "silu")),
    {"hidden_size": 192, "num_heads": 2, "depth": 5, "image_size": 512, "dtype": torch.float16},
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape.values()))[:40])
def test_features_and_ids_equal_those_of_transformers(tmp_path, shape):
    pytest.importorskip("transformers")
    generate_checkpoint(tmp_path, **shape)
    pixels = noise_images(patch=shape.get("patch_size", 16))
    images = [Image.fromarray(each) for each in pixels]
    oracle, ours = Baseline(tmp_path), ImageTokenizer(tmp_path, "cpu")
    features = ours.visual(*ours.image_processor(images).values())
    # Tight enough to tell the two forms of GELU apart.
    torch.testing.assert_close(features, oracle.features(pixels), atol=2e-5, rtol=0)
    assert ours.encode_batch(images) == [ids.ravel().tolist() for ids in oracle.encode(pixels)]


def test_an_image_does_not_see_its_neighbours(tiny_model):
    engine, images = engine_for(tiny_model), noise_images()
    together = engine.encode_pixels(images).ids
    assert [ids.shape for ids in together] == MIXED_GRIDS
    assert np.array_equal(flat(together), flat(engine.encode_pixels([i]).ids[0] for i in images))
    assert len(set(flat(together))) > 80


@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.99), ("bf16", 0.95)])
def test_half_types_keep_most_ids_over_a_float32_stream(tiny_model, precision, share):
    images, half = noise_images([(20, 20), (15, 30)]), engine_for(tiny_model, precision=precision)
    seen = []
    block = half.encoder.blocks[1]
    for layer in block.norm2, block.fc1:
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    ids = flat(half.encode_pixels(images).ids)
    assert seen == [torch.float32, {"fp16": torch.float16, "bf16": torch.bfloat16}[precision]]
    assert (ids == flat(engine_for(tiny_model).encode_pixels(images).ids)).mean() >= share


def test_the_blocks_never_ask_the_device_for_a_value():
    """Tensors on the meta device have no values, so any read-back would raise."""
    shapes, meta = TINY.tensor_shapes(), torch.device("meta")
    encoder = Encoder(
        TINY,
        lambda key, dtype: torch.empty(shapes[key], dtype=dtype, device=meta),
        meta,
        torch.bfloat16,
    )
    assert encoder(torch.empty(19, 768, device=meta), [(3, 5), (2, 2)]).shape == (19, 48)


def test_position_tables_are_reused_within_a_bound():
    tables = PositionTables(torch.randn(64, 8), max_bytes=100 * 8 * 4)
    first, second = tables[5, 8], tables[8, 5]
    assert tables[5, 8] is first
    tables[6, 6]
    assert tables[5, 8] is first and tables.held_bytes == (40 + 36) * 8 * 4
    assert tables[8, 5] is not second and torch.equal(tables[8, 5], second)
    assert len(tables[20, 20]) == 400 and tables.held_bytes == 0


def test_the_ids_stored_for_the_gpu_tests_are_those_of_transformers():
    images, stored = reference_case()
    assert flat(Baseline(REFERENCE_MODEL).encode(images)).tolist() == stored
    assert len(set(stored)) > 10


def test_the_patch_layer_is_exact_in_every_precision(tmp_path):
    generate_checkpoint(tmp_path, dtype=torch.float32)
    pixels, features = torch.randn(15, 768, generator=torch.Generator().manual_seed(0)), []
    for precision in "fp32", "fp16", "bf16":
        encoder = engine_for(tmp_path, precision=precision).encoder
        encoder.blocks.clear()
        features.append(encoder(pixels, [(3, 5)]))
    assert torch.equal(features[0], features[1]) and torch.equal(features[0], features[2])
