"""Single operations on a GPU: our kernels beside cuBLAS and the other attention kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.timing import print_table, rates_side_by_side
from pipeline.model.llada.attention import candidates, find_boundaries, working
from pipeline.model.llada.engine import Engine
from pipeline.tools.bench import repeated

OPERATIONS = 1.5e14
"""For each timing: enough for a GPU to reach the clock that its power limit allows."""


def compare_linear(engine: Engine, rounds: int) -> None:
    from pipeline.model.llada.kernels.linear import add_linear, linear

    block, device, tokens = engine.encoder.blocks[0], engine.device, engine.token_budget
    rows = []
    for name, epilogue in ("qkv", "bias"), ("fc1", "GELU"), ("proj", "add"), ("fc2", "add"):
        layer = getattr(block, name)
        x = torch.randn(tokens, layer.in_features, device=device, dtype=engine.encoder.dtype)
        operands, residual = (x, layer.weight, layer.bias), torch.randn_like(layer(x).float())
        steps: dict[str, Callable[[torch.Tensor], object]] = {"GELU": F.gelu, "add": residual.add_}
        then = steps.get(epilogue, lambda result: result)
        ours: Callable[[], object] = partial(linear, *operands, epilogue == "GELU")
        if epilogue == "add":
            ours = partial(add_linear, residual, *operands)
        alone = partial(F.linear, *operands)
        calls: dict[str, Callable[[], object]] = {
            "alone": alone,
            "apart": partial(_in_turn, alone, then),
            "ours": ours,
        }
        rates = _teraflops(calls, 2.0 * tokens * layer.weight.numel(), device, rounds)
        rows.append([f"{name} and {epilogue}", *rates.values()])
    print_table(["TFLOP/s", "cuBLAS, no epilogue", "cuBLAS, then the epilogue", "fused"], rows)


def compare_attention(engine: Engine, rounds: int) -> None:
    """Each kernel that works here, in the engine's order of preference."""
    device, dtype, config = engine.device, engine.encoder.dtype, engine.config
    heads = config.num_heads, config.head_dim
    kernels = list(working(candidates(device, dtype, config.head_dim), device, dtype, *heads))
    rows = []
    for name, pattern in ("512×512", [1024]), ("mixed buckets", [1008, 936, 1008, 1024]):
        lengths = pattern * max(1, engine.token_budget // sum(pattern))
        calls = {}
        for kernel in kernels:
            bounds = find_boundaries(lengths, device, kernel.static_shapes)
            qkv = torch.randn(sum(lengths) + bounds.filler, 3, *heads, device=device, dtype=dtype)
            calls[kernel.name] = partial(kernel.run, qkv, bounds)
        flops = sum(4.0 * length**2 * config.hidden_size for length in lengths)
        rows.append([name, *_teraflops(calls, flops, device, rounds, share=0.3).values()])
    print_table(["attention, TFLOP/s", *(kernel.name for kernel in kernels)], rows)


def _in_turn(first: Callable[[], torch.Tensor], then: Callable[[torch.Tensor], object]) -> object:
    return then(first())


def _teraflops(
    calls: Mapping[str, Callable[[], object]],
    flops: float,
    device: torch.device,
    rounds: int,
    share: float = 1.0,
) -> dict[str, str]:
    times = max(1, round(share * OPERATIONS / flops))
    workloads = {name: repeated(call, flops, times, device) for name, call in calls.items()}
    return {name: f"{r * 1e-12:.0f}" for name, r in rates_side_by_side(workloads, rounds).items()}
