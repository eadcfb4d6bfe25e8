"""The GPU kernels cannot run here, so stand-ins with their published signatures take the calls."""

import random
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise

import numpy as np
import pytest
import torch

from pipeline.errors import UsageError
from pipeline.model.llada import attention
from pipeline.model.llada.attention import (
    FLASH_2,
    FLASH_3,
    SDPA,
    SDPA_CUDNN,
    TORCH_CUDNN,
    TORCH_FLASH,
    TRITON,
    Attention,
    find_boundaries,
)
from tests.support.checkpoints import engine_for, flat, noise_images

CPU = torch.device("cpu")


def plain_attention(q, k, v, offsets_q, offsets_k, longest_q, longest_k):
    assert offsets_q.dtype == torch.int32 and torch.equal(offsets_q, offsets_k)
    assert (offsets_q[0], offsets_q[-1]) == (0, len(q)) and q.stride(-1) == 1
    assert type(longest_q) is int and offsets_q.diff().max() <= longest_q == longest_k
    outputs = []
    for start, end in pairwise(offsets_q.tolist()):
        a, b, c = (each[start:end].float().transpose(0, 1) for each in (q, k, v))
        outputs.append(((a @ b.mT / q.shape[-1] ** 0.5).softmax(-1) @ c).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


def flash_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0):
    return plain_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)


def flash_3(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None):
    return plain_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)


def aten_flash(q, k, v, offsets_q, offsets_k, max_q, max_k, dropout, causal, debug, **options):
    assert (dropout, causal, debug, options.get("scale")) == (0, False, False, None)
    unused = (torch.empty(0) for _ in range(4))
    return plain_attention(q, k, v, offsets_q, offsets_k, max_q, max_k), *unused


@pytest.fixture
def install(monkeypatch):
    def install(name, function):
        module = module_from_spec(ModuleSpec(name, None))
        module.flash_attn_varlen_func = function
        monkeypatch.setitem(sys.modules, name, module)

    for name in "flash_attn", "flash_attn_interface":
        monkeypatch.setitem(sys.modules, name, None)
    return install


@pytest.fixture
def kernels_on_cpu(install):
    """PyTorch's real `varlen_attn` and its real operator schema stay in the path."""
    install("flash_attn", flash_2)
    install("flash_attn_interface", flash_3)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", aten_flash, "CPU")
    yield
    library._destroy()


def first_working(*kernels):
    return next(attention.working(kernels, CPU, torch.float16, 2, 96))


@pytest.mark.parametrize(
    "kernel", [FLASH_3, TORCH_CUDNN, SDPA_CUDNN, FLASH_2, TORCH_FLASH], ids=lambda k: k.name
)
def test_each_adapter_passes_the_trial_and_gives_sdpas_ids(kernels_on_cpu, tiny_model, kernel):
    assert first_working(kernel) is kernel
    engine, images = engine_for(tiny_model), noise_images()
    wanted = flat(engine.encode_pixels(images).ids)
    engine.encoder.attention = kernel
    assert np.array_equal(flat(engine.encode_pixels(images).ids), wanted)
    assert engine.details["attention"] == kernel.name


def test_early_flash_3_builds_return_a_pair(install):
    install("flash_attn_interface", lambda *arguments: (flash_3(*arguments), None))
    assert first_working(FLASH_3) is FLASH_3


def test_a_kernel_that_is_broken_or_wrong_is_passed_over_aloud(install, caplog):
    across = Attention("across", lambda qkv, _: SDPA.run(qkv, find_boundaries([len(qkv)], CPU)))
    nan = Attention("nan", lambda qkv, packing: SDPA.run(qkv, packing) * torch.nan)
    assert first_working(FLASH_2, across, nan) is SDPA
    assert [record.args[0] for record in caplog.records] == ["flash-attn-2", "across", "nan"]


@pytest.mark.parametrize(
    ("generation", "installed", "version", "wanted"),
    [
        (9, True, "2.14.1", [FLASH_3, TORCH_CUDNN, FLASH_2, TORCH_FLASH, TRITON]),
        (9, False, "2.11.0", [SDPA_CUDNN, TORCH_FLASH, TRITON]),
        (10, True, "2.14.1", [TORCH_CUDNN, FLASH_2, TORCH_FLASH]),
        (8, True, "2.14.1", [FLASH_2, TORCH_FLASH]),
        (7, True, "2.14.1", []),
    ],
)
def test_candidates_follow_the_device(install, monkeypatch, generation, installed, version, wanted):
    for name in ("flash_attn", "flash_attn_interface") * installed:
        install(name, None)
    install("triton", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 92400)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert attention.candidates(torch.device("cuda"), torch.float16, 96) == wanted
    assert attention.candidates(torch.device("cuda"), torch.float32, 96) == []


def test_the_environment_steps_past_a_kernel(kernels_on_cpu, monkeypatch):
    monkeypatch.setattr(attention, "candidates", lambda *_: [FLASH_3, TORCH_CUDNN, TORCH_FLASH])
    choose = partial(attention.choose_attention, CPU, torch.float16, 2, 96)
    for name, kernel in ("", FLASH_3), ("flash-attn-2", TORCH_FLASH), ("sdpa", SDPA):
        monkeypatch.setenv("SHARDTOK_ATTENTION", name)
        assert choose() is kernel
    monkeypatch.setenv("SHARDTOK_ATTENTION", "flash")
    with pytest.raises(UsageError, match="one of flash-attn-3, torch-cudnn"):
        choose()


def test_static_shapes_turn_a_thousand_full_batches_into_few_shapes():
    generator, shapes, filler = random.Random(0), set(), 0
    for _ in range(1000):
        lengths = []
        while sum(lengths) + (length := 4 * generator.randint(16, 625)) <= 33792:
            lengths.append(length)
        packing = find_boundaries(lengths, CPU, static_shapes=True)
        assert packing.offsets.diff().tolist()[: len(lengths)] == lengths
        assert packing.offsets[-1] <= 33792
        shapes.add((int(packing.offsets[-1]), len(packing.offsets), packing.longest))
        filler += packing.filler
    assert len(shapes) <= 20 and filler / (1000 * 33792) < 0.01
