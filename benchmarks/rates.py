"""What the device does on single operations: the yardsticks for the engine."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.timing import Spread, rates_side_by_side
from pipeline.model.attention import candidates, working
from pipeline.model.engine import Engine
from pipeline.model.packing import pack
from pipeline.model.products import arrange, linear

Contender = Callable[[], float]


def product_contenders(engine: Engine) -> dict[str, Contender]:
    """A square product and the model's widest, by `torch.mm` and by the engine's own routine."""
    device, config = engine.device, engine.config
    # Long enough for a GPU to reach the clock that its power limit allows.
    side, work = (8192, 5e14) if device.type == "cuda" else (2048, 6e10)
    new = partial(torch.randn, device=device, dtype=engine.encoder.dtype)
    widest = engine.token_budget, config.hidden_size, config.intermediate_size
    contenders = {}
    for shape, (rows, inner, columns) in ("square", (side,) * 3), ("widest", widest):
        x, weight, flops = new(rows, inner), new(columns, inner), 2.0 * rows * inner * columns
        plain = partial(torch.mm, x, weight.T, out=new(rows, columns))
        contenders[f"torch.mm, {shape}"] = _repeated(plain, flops, work, device)
        own = partial(linear, x, arrange(weight), None)
        contenders[f"linear, {shape}"] = _repeated(own, flops, work, device)
    return contenders


def attention_rates(engine: Engine, rounds: int, length: int = 1024) -> dict[str, Spread]:
    """FLOP/s of each kernel that works here, in the engine's order of preference."""
    device, dtype = engine.device, engine.encoder.dtype
    heads = engine.config.num_heads, engine.config.head_dim
    lengths = [length] * max(1, engine.token_budget // length)
    qkv = torch.randn(sum(lengths), 3, *heads, device=device, dtype=dtype)
    flops = 4.0 * len(qkv) * length * engine.config.hidden_size
    contenders = {}
    for kernel in working(candidates(device, dtype), device, dtype, *heads):
        call = partial(kernel.run, qkv, pack(lengths, device, kernel.steady))
        contenders[kernel.name] = _repeated(call, flops, 100 * flops, device)
    return rates_side_by_side(contenders, rounds)


def _repeated(
    call: Callable[[], object], flops: float, work: float, device: torch.device
) -> Contender:
    repeats = max(1, round(work / flops))

    def run() -> float:
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return repeats * flops

    return run
