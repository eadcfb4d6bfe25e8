"""What can be known of the Triton kernels without a GPU."""

import os
import re
import subprocess
import sys

import pytest
import torch

from pipeline.model.generate import generate_checkpoint
from tests.support.checkpoints import engine_for, flat, noise_images

triton = pytest.importorskip("triton")

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def test_the_kernels_are_right_in_the_interpreter(tmp_path):
    """In another process, since the interpreter is chosen when Triton is imported."""
    generate_checkpoint(tmp_path / "gelu", dtype=torch.float32)
    generate_checkpoint(tmp_path / "silu", hidden_act="silu", attention_bias=False, depth=1)
    script = f"""
from tests.support.kernels import *
check_linear("cpu", torch.float16, [(1, 48, 96), (300, 136, 520), (1100, 16, 264)])
check_gelu("cpu")
check_norm("cpu", 48)
check_attention("cpu", 96)
check_attention("cpu", 64)
check_fused_encoder("cpu", {str(tmp_path / "gelu")!r})
check_fused_encoder("cpu", {str(tmp_path / "silu")!r})
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@pytest.fixture
def assert_fits(tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def check(kernel, capability, types, constants, **options):
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(i,): [["tt.divisibility", 16]] for i, each in enumerate(types) if "*" in each}
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
        usage = subprocess.check_output(command, text=True)
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], usage
        assert compiled.metadata.shared <= SHARED_MEMORY[capability]
        return compiled.asm["ptx"]

    return check


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("epilogue", "outputs", "inputs"),
    [("none", 4608, 1536), ("gelu", 6144, 1536), ("add", 1536, 6144)],
)
def test_the_linear_kernel_compiles_without_spills(
    assert_fits, capability, epilogue, outputs, inputs
):
    from pipeline.model.llada.kernels import linear

    tiling = linear.choose_tiling(capability // 10, epilogue)
    types = [
        f"tensordesc<{kind}{block}>" if tiling.tma else f"*{kind}"
        for kind, block in zip(
            ["fp16", "fp16", "fp32" if epilogue == "add" else "fp16"], tiling.blocks, strict=True
        )
    ]
    constants = linear.constants(tiling, epilogue, outputs, inputs)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    ptx = assert_fits(
        linear.linear_kernel, capability, [*types, "*fp16", "i32"], constants, **options
    )
    assert "cp.async" in ptx and "mma" in ptx


def test_the_attention_kernel_compiles_without_spills(assert_fits):
    from pipeline.model.llada.kernels.attention import HOPPER, attention_kernel

    blocks = [(height, width) for height in (HOPPER.queries, HOPPER.keys) for width in (64, 32)]
    types = [f"tensordesc<fp16{list(block)}>" for block in blocks] + ["*fp16", "*i32", "fp32"]
    options = {"num_warps": HOPPER.warps, "num_stages": HOPPER.stages, "maxnreg": HOPPER.registers}
    assert_fits(attention_kernel, 90, types, {"HIDDEN": 1536}, **options)


def test_kernels_that_cannot_run_are_passed_over_aloud(tiny_model, caplog):
    engine, plain = (engine_for(tiny_model, precision="fp16", fused=f) for f in (True, False))
    assert not engine.details["fused"] and "fused kernels are not used" in caplog.text
    ours, wanted = (flat(each.encode_pixels(noise_images()).ids) for each in (engine, plain))
    assert ours.tolist() == wanted.tolist()
