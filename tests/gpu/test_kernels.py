import pytest
import torch

from tests.support.checkpoints import engine_for, noise_images

pytestmark = pytest.mark.gpu


@pytest.fixture
def checks(gpu):
    if torch.cuda.get_device_capability(gpu)[0] < 8:
        pytest.skip("the kernels need Ampere or later")
    from tests.support import kernels

    return kernels


def test_the_linear_kernel_is_right(checks):
    checks.check_linear(
        "cuda", torch.float16, [(1, 1536, 4608), (9001, 1536, 4608), (300, 136, 520)]
    )
    checks.check_gelu("cuda")


def test_the_norm_kernel_is_right(checks):
    checks.check_norm("cuda", 1536)


def test_the_attention_kernel_is_right(gpu, checks):
    if torch.cuda.get_device_capability(gpu)[0] != 9:
        pytest.skip("it is used on Hopper only")
    checks.check_attention("cuda", 96)


def test_the_fused_encoder_keeps_the_ids(checks, tiny_model):
    checks.check_fused_encoder("cuda", tiny_model)


def test_an_images_ids_do_not_depend_on_its_batch(gpu, checks, wide_model, monkeypatch):
    monkeypatch.setenv("SHARDTOK_ATTENTION", "torch-flash")
    engine = engine_for(wide_model, gpu, fused=True)
    images = noise_images([(26, 38), (1, 1), (32, 32), (7, 9)] * 8)
    alone = [engine.encode_pixels([image]).ids[0].tolist() for image in images]
    assert [ids.tolist() for ids in engine.encode_pixels(images).ids] == alone
