import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pipeline.errors import DeviceError, ShardError, UsageError
from pipeline.model import hardware
from pipeline.model.generate import generate_checkpoint
from tests.support.checkpoints import (
    edited_tensors,
    engine_for,
    flat,
    noise_images,
    overflow_on_white,
    torch_setting,
)


def fail_above(engine, tokens, error):
    def hook(layer, inputs):
        if len(inputs[0]) > tokens:
            raise error

    engine.encoder.blocks[1].fc1.register_forward_pre_hook(hook)


def test_threads_get_their_own_ids_and_take_turns_on_the_device(tiny_model):
    engine, held = engine_for(tiny_model), []
    batches = [noise_images(seed=seed) for seed in range(8)]
    wanted = [flat(engine.encode_pixels(batch).ids).tolist() for batch in batches]
    engine.encoder.blocks[0].fc1.register_forward_hook(lambda *_: held.append(engine.lock.locked()))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(engine.encode_pixels, batches))
    assert [flat(result.ids).tolist() for result in results] == wanted
    assert held == [True] * 8 and all(result.seconds > 0 for result in results)


def test_read_only_and_strided_pixels_are_taken_as_they_are(tiny_model):
    engine, image = engine_for(tiny_model), noise_images([(4, 6)])[0][::-1, ::2]
    image.flags.writeable = False
    strided, copied = engine.encode_pixels([image, image.copy()]).ids
    assert np.array_equal(strided, copied)
    with pytest.raises(UsageError, match="uint8"):
        engine.encode_pixels([image / 255])


def test_only_the_images_that_overflow_fp16_are_computed_again(model, caplog):
    white, images = overflow_on_white(model), noise_images([(2, 2), (3, 1)])
    half, full = engine_for(model, precision="fp16"), engine_for(model)
    assert half.encode_pixels(images).widened == 0
    assert not any(block.may_overflow for block in half.encoder.blocks)
    encoded = half.encode_pixels([images[0], white, images[1]])
    assert encoded.widened == 1
    assert np.array_equal(encoded.ids[1], full.encode_pixels([white]).ids[0])
    assert np.array_equal(flat(encoded.ids[::2]), flat(half.encode_pixels(images).ids))
    assert "--precision bf16" not in caplog.text
    for _ in range(2):
        assert half.encode_pixels([white] * 4).widened == 4
    assert caplog.text.count("Pass --precision bf16") == 1
    assert engine_for(model, precision="bf16").encode_pixels([white]).widened == 0


@pytest.mark.parametrize("value", [1e5, -1e5])
@pytest.mark.parametrize(
    ("tensor", "row"),
    [
        ("attn.qkv.bias", 0),
        ("attn.qkv.bias", 48),
        ("attn.qkv.bias", 96),
        ("attn.proj.bias", 0),
        ("attn.qkv.weight", 50),
        ("norm1.bias", 0),
        ("norm2.bias", 0),
        ("mlp.fc1.weight", 0),
        ("mlp.fc2.weight", 0),
    ],
)
def test_an_overflow_anywhere_in_a_block_is_noticed(model, tensor, row, value):
    with edited_tensors(model) as tensors:
        tensors[f"model.visual.blocks.1.{tensor}"][row] = value
    for image in noise_images([(1, 1), (1, 3), (8, 8)]):
        encoded = engine_for(model, precision="fp16").encode_pixels([image])
        assert encoded.widened == 1
        assert np.array_equal(encoded.ids, engine_for(model).encode_pixels([image]).ids)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_no_id_comes_from_features_that_overflow_float32(model, precision):
    with edited_tensors(model) as tensors:
        tensors["model.visual.patch_embed.proj.weight"][:] = 3e38
    with pytest.raises(ShardError, match="not finite even in float32"):
        engine_for(model, precision=precision).encode_pixels(noise_images())


def test_weights_replaced_since_the_start_are_not_mixed_in(model):
    white = overflow_on_white(model)
    engine = engine_for(model, precision="fp16")
    generate_checkpoint(model, seed=1)
    with pytest.raises(UsageError, match="changed while in use"):
        engine.encode_pixels([white])


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("full"),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ],
)
def test_a_batch_that_does_not_fit_is_split(tiny_model, error):
    engine, images = engine_for(tiny_model), noise_images([(4, 4)] * 8)
    wanted = flat(engine.encode_pixels(images).ids)
    fail_above(engine, 32, error)
    encoded = engine.encode_pixels(images)
    assert encoded.splits == 3 and np.array_equal(flat(encoded.ids), wanted)
    with pytest.raises(MemoryError, match="One image of 160×64"):
        engine.encode_pixels(noise_images([(1, 1), (4, 10)]))
    assert not engine.lock.locked()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_real_failure_to_allocate_splits_the_batch(tmp_path):
    generate_checkpoint(tmp_path, intermediate_size=65536, depth=1)
    script = f"""
import psutil, resource, torch
from tests.support.checkpoints import *
torch.set_num_threads(1)
engine, images = engine_for({str(tmp_path)!r}), noise_images([(8, 8)] * 16)
wanted = [engine.encode_pixels([image]).ids[0] for image in images[:2]]
limit = psutil.Process().memory_info().vms + 200_000_000
resource.setrlimit({resource.RLIMIT_AS}, (limit, limit))
encoded = engine.encode_pixels(images)
print(encoded.splits > 0, len(encoded.ids), np.array_equal(encoded.ids[:2], wanted))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True 16 True\n"


def test_any_other_cuda_error_condemns_the_worker(tiny_model):
    engine = engine_for(tiny_model)
    fail_above(engine, 0, torch.AcceleratorError("CUDA error: an illegal memory access\nadvice"))
    with pytest.raises(DeviceError, match=r"illegal memory access$"):
        engine.encode_pixels(noise_images())


@pytest.mark.parametrize(
    ("flags", "precision", "warned"),
    [
        ("avx2 f16c", "fp16", True),
        ("avx2 f16c", "bf16", True),
        ("avx2 f16c", "auto", False),
        ("avx512_bf16", "bf16", False),
        ("avx512_bf16", "fp16", True),
    ],
)
def test_a_half_type_that_the_cpu_lacks_is_warned_of(monkeypatch, caplog, flags, precision, warned):
    monkeypatch.setattr(hardware, "_cpu_facts", lambda: {"flags": flags})
    chosen = hardware.choose_precision(precision, torch.device("cpu"))
    assert chosen == precision.replace("auto", "fp32")
    assert ("slower" in caplog.text) == warned


@pytest.mark.parametrize(
    ("options", "match"), [({"precision": "fp8"}, "fp8"), ({"token_budget": 0}, "budget is 0")]
)
def test_a_bad_option_is_named(tiny_model, options, match):
    with pytest.raises(UsageError, match=match):
        engine_for(tiny_model, **options)


def test_a_programs_lossy_setting_is_named_once(tiny_model, caplog):
    engine = engine_for(tiny_model)
    engine.encode_pixels(noise_images())
    assert not caplog.text
    with torch_setting(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"):
        engine.encode_pixels(noise_images())
        engine.encode_pixels(noise_images())
    assert caplog.text.count("set_float32_matmul_precision") == 1


@pytest.mark.parametrize(("width", "budget"), [(1536, 1024), (768, 1024), (64, 8192)])
def test_only_a_narrow_network_gets_a_larger_batch_on_a_cpu(width, budget):
    assert hardware.default_token_budget(torch.device("cpu"), width) == budget
