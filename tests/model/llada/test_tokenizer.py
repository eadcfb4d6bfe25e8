import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import ImagePreprocessor, ImageTokenizer
from pipeline.errors import UsageError
from pipeline.model.hardware import default_token_budget
from tests.support.checkpoints import noise_images, overflow_on_white, weights_path


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return ImageTokenizer(tiny_model, device="cpu")


def picture(grid=(3, 5), seed=0):
    return Image.fromarray(noise_images([grid], seed)[0])


def test_ids_equal_the_references_alone_and_in_a_batch(shared):
    golden = json.loads((shared / "golden" / "tiny_tokens.json").read_text())
    images = [Image.open(shared / "golden" / "images" / name) for name in golden]
    tokenizer = ImageTokenizer(shared / "golden" / "tiny", device="cpu", dtype=torch.float32)
    assert tokenizer.encode_batch(images) == [each["token_ids"] for each in golden.values()]
    for image, wanted in zip(images, golden.values(), strict=True):
        info = tokenizer.encode_with_info(image)
        assert json.loads(json.dumps({key: info[key] for key in wanted})) == wanted


def test_it_describes_itself(tokenizer):
    assert (tokenizer.codebook_size, tokenizer.embed_dim) == (512, 32)
    assert (tokenizer.device, tokenizer.dtype) == (torch.device("cpu"), torch.float32)
    assert tokenizer.spatial_merge_size == 1


def test_the_parts_give_the_ids_of_the_whole(tokenizer):
    image = picture()
    info = tokenizer.encode_with_info(image)
    assert (info["grid_thw"], info["num_tokens"], info["image_size"]) == ((1, 3, 5), 15, (80, 48))
    inputs = tokenizer.image_processor([image])
    assert torch.equal(inputs["pixel_values"], info["pixel_values"])
    features = tokenizer.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
    ids = tokenizer.vqmodel.encode(features.view(1, 3, 5, -1).permute(0, 3, 1, 2))
    assert ids.tolist() == info["token_ids"] == tokenizer.encode(image)


def test_patches_go_row_by_row_and_are_flattened_channel_first(model):
    weights_path(model).unlink()
    image = picture((2, 3))
    inputs = ImagePreprocessor(model / "image_tokenizer")([image, picture((1, 1))])
    assert inputs["image_grid_thw"].tolist() == [[1, 2, 3], [1, 1, 1]]
    assert inputs["pixel_values"].dtype == torch.float32
    wanted = np.asarray(image)[16:32, 0:16].transpose(2, 0, 1).ravel() / 127.5 - 1
    np.testing.assert_allclose(inputs["pixel_values"][3], wanted, atol=1e-6)


def test_a_list_longer_than_a_batch_keeps_its_order(tokenizer):
    images = [picture((20, 20 + seed), seed) for seed in range(24)]
    alone = [tokenizer.encode(image) for image in images]
    assert sum(map(len, alone)) > default_token_budget(torch.device("cpu"), hidden_size=48)
    assert tokenizer.encode_batch(iter(images)) == alone
    assert tokenizer.encode_batch([]) == []


def test_only_rgba_is_put_on_white(tokenizer):
    white, black = (tokenizer.encode(Image.new("RGB", (32, 32), c)) for c in ("white", "black"))
    assert tokenizer.encode(Image.new("RGBA", (32, 32), (0, 0, 0, 0))) == white != black
    assert tokenizer.encode(Image.new("LA", (32, 32), (0, 0))) == black


def test_the_callers_modes_do_not_change_ids(tokenizer):
    image = picture((12, 12))
    wanted = tokenizer.encode(image)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert tokenizer.encode(image) == wanted


def test_features_that_overflow_are_computed_wider(model):
    inputs = ImagePreprocessor(model)(Image.fromarray(overflow_on_white(model)))
    half, full = (ImageTokenizer(model, "cpu", dtype) for dtype in (torch.float16, torch.float32))
    assert torch.equal(half.visual(*inputs.values()), full.visual(*inputs.values()))


@pytest.mark.parametrize(
    ("mistake", "match"),
    [
        (lambda t: t.encode(Image.new("RGB", (30, 32))), "30×32 .* multiples of 16"),
        (lambda t: t.encode(Image.new("RGB", (0, 0))), "0×0"),
        (lambda t: t.encode("cat.png"), "PIL image, not str"),
        (lambda t: t.visual(torch.zeros(3, 768), torch.tensor([[1, 2, 2]])), r"\[4, 768\]"),
        (lambda t: t.vqmodel.encode(torch.zeros(4, 48)), r"\[images, 48, rows, columns\]"),
        (lambda t: t.vqmodel.encode(torch.full((1, 48, 1, 1), torch.nan)), "NaN"),
    ],
)
def test_a_mistake_is_explained(tokenizer, mistake, match):
    with pytest.raises(UsageError, match=match):
        mistake(tokenizer)


@pytest.mark.parametrize(
    "options", [{"dtype": torch.int8}, {"device": "tpu"}, {"device": "cuda:99"}]
)
def test_a_bad_device_or_type_is_named(tiny_model, options):
    with pytest.raises(UsageError, match=str(*options.values())):
        ImageTokenizer(tiny_model, **options)


def test_it_works_with_only_torch_safetensors_numpy_and_pillow(tokenizer, tiny_model):
    script = """
import sys
for name in "fsspec s3fs ray pydantic typer rich tenacity huggingface_hub transformers".split():
    sys.modules[name] = None
import torch
from PIL import Image
settings = lambda: (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().sum())
before = settings()
from pipeline import ImageTokenizer
print(ImageTokenizer(sys.argv[1], "cpu").encode(Image.new("RGB", (32, 32), "red")))
assert settings() == before
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tiny_model])
    assert json.loads(printed) == tokenizer.encode(Image.new("RGB", (32, 32), "red"))
