import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import ImageTokenizer
from pipeline.model.llada.attention import SDPA, candidates, find_boundaries
from pipeline.model.llada.fused import FASTER_ON
from pipeline.model.llada.quantizer import UNSETTLED
from pipeline.model.patches import cut_patches
from tests.support.checkpoints import (
    REFERENCE_MODEL,
    engine_for,
    flat,
    noise_images,
    overflow_on_white,
    reference_case,
    torch_setting,
)

pytestmark = pytest.mark.gpu

GRIDS = [(32, 32), (1, 1), (50, 50), (16, 16), (16, 16), (26, 38), (8, 8)]


def agreement(engine, other, images):
    ours, theirs = (flat(each.encode_pixels(images).ids) for each in (engine, other))
    return (ours == theirs).mean()


def test_float32_gives_the_references_ids(gpu, shared):
    golden = json.loads((shared / "golden" / "tiny_tokens.json").read_text())
    images = [Image.open(shared / "golden" / "images" / name) for name in golden]
    tokenizer = ImageTokenizer(shared / "golden" / "tiny", gpu, torch.float32)
    assert tokenizer.encode_batch(images) == [each["token_ids"] for each in golden.values()]


def test_float32_gives_the_stored_ids_of_transformers(gpu):
    images, wanted = reference_case()
    engine = engine_for(REFERENCE_MODEL, gpu, precision="fp32", compile=False)
    assert flat(engine.encode_pixels(images).ids).tolist() == wanted


def test_float32_agrees_with_the_cpu(exact, wide_model):
    assert agreement(exact, engine_for(wide_model), noise_images([(32, 32), (5, 9)])) >= 0.998


def test_the_default_is_fp16_fused_or_compiled_with_the_first_kernel(gpu, tuned):
    first = [*candidates(gpu, torch.float16, 96), SDPA][0]
    fused = torch.cuda.get_device_capability(gpu)[0] in FASTER_ON
    wanted = {"precision": "fp16", "fused": fused, "compiled": not fused, "attention": first.name}
    assert {key: tuned.details[key] for key in wanted} == wanted


def test_fp16_keeps_float32s_ids(tuned, compiled, exact):
    for engine in tuned, compiled:
        assert agreement(engine, exact, noise_images(GRIDS * 4)) >= 0.996


def test_a_programs_lossy_settings_are_named(gpu, tiny_model, caplog):
    engine = engine_for(tiny_model, gpu, compile=False)
    for setting in ("fp32_precision", "tf32"), ("allow_fp16_accumulation", True):
        with torch_setting(torch.backends.cuda.matmul, *setting):
            engine.encode_pixels(noise_images())
    assert "allow_tf32" in caplog.text and "allow_fp16_accumulation" in caplog.text


def test_bf16_keeps_most(gpu, wide_model, exact):
    half = engine_for(wide_model, gpu, precision="bf16", compile=False)
    assert agreement(half, exact, noise_images(GRIDS)) >= 0.95


@pytest.mark.parametrize("lengths", [[1024] * 8, [2500, 1, 64, 988, 988, 3], [4], [64] * 130])
def test_every_kernel_agrees_with_float32(gpu, lengths):
    for kernel in [*candidates(gpu, torch.float16, 96), SDPA]:
        bounds = find_boundaries(lengths, gpu, kernel.static_shapes)
        generator = torch.Generator(gpu).manual_seed(0)
        shape = sum(lengths) + bounds.filler, 3, 16, 96
        qkv = torch.randn(shape, generator=generator, device=gpu).half()
        distance = (kernel.run(qkv, bounds) - SDPA.run(qkv.float(), bounds)).abs().max()
        assert distance < 0.01, kernel.name


def test_the_shortlist_gives_the_float32_quantizers_ids(gpu, tuned, exact):
    features = torch.randn(20_000, 1536, generator=torch.Generator(gpu).manual_seed(0), device=gpu)
    assert (tuned.quantizer.propose(features) == UNSETTLED).float().mean() < 0.1
    # Two float32 kernels add in different orders, which may flip a near tie.
    assert (tuned.quantizer(features) != exact.quantizer(features)).sum() <= 2


def test_new_shapes_compile_nothing(compiled):
    with torch.compiler.set_stance("fail_on_recompile"):
        for grids in [(1, 2)], [(48, 32)], [(64, 64)], GRIDS, [(32, 32)] * 40:
            compiled.encode_pixels(noise_images(grids))
    assert compiled.details["compiled"]  # A refused recompilation would end in eager code.


def test_a_batch_gives_the_same_ids_on_any_thread_and_in_a_new_engine(gpu, tuned, wide_model):
    batches = [noise_images(GRIDS[seed % 3 :], seed) for seed in range(12)]
    wanted = [flat(tuned.encode_pixels(batch).ids).tolist() for batch in batches]
    for engine in tuned, engine_for(wide_model, gpu):
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(engine.encode_pixels, batches))
        assert [flat(result.ids).tolist() for result in results] == wanted


def test_a_batch_is_queued_without_waiting_for_the_device(gpu, tuned):
    patches, grids = cut_patches(noise_images(GRIDS), 16)
    patches = patches.to(gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with tuned.running():
            ids = tuned.quantizer.propose(tuned.encoder(tuned.normalize(patches), grids))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(ids) == len(patches)


def test_an_image_that_overflows_is_computed_again_alone(gpu, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    white, (other,) = overflow_on_white(model), noise_images([(2, 2)])
    encoded = engine_for(model, gpu, compile=False).encode_pixels([other, white, other])
    assert encoded.widened == 1
    assert np.array_equal(encoded.ids[1], engine_for(model).encode_pixels([white]).ids[0])


def test_the_parts_give_the_ids_of_the_whole(gpu, tiny_model):
    tokenizer, image = ImageTokenizer(tiny_model), Image.fromarray(noise_images([(3, 5)])[0])
    features = tokenizer.visual(*tokenizer.image_processor(image).values())
    assert (features.device, tokenizer.dtype) == (gpu, torch.float16)
    ids = tokenizer.vqmodel.encode(features.view(1, 3, 5, -1).permute(0, 3, 1, 2))
    assert ids.tolist() == tokenizer.encode(image)
