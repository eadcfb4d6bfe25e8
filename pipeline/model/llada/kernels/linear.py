"""A matrix multiplication whose epilogue applies GELU, or adds to the float32 residual stream."""

from dataclasses import dataclass, replace
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    pieces: int
    """The epilogue writes a tile in this many parts, which then fit in shared memory."""
    resident: int = 0
    """Programs on each multiprocessor, which loop over the tiles. With 0 each tile has its own."""
    group: int = 8
    """Rows of tiles that are worked through together, so that they share the L2 cache."""
    tma: bool = True
    """Tiles are moved by the copy engine that GPUs have from Hopper on."""
    reduces: bool = False
    """The residual is added by that engine too, and never passes through registers."""

    @property
    def blocks(self) -> tuple[list[int], ...]:
        """What is read at once of the input and the weight, and written at once of the output."""
        piece = self.columns // self.pieces
        return [self.rows, self.depth], [self.columns, self.depth], [self.rows, piece]


HOPPER = {
    "none": Tiling(128, 256, 64, warps=8, stages=4, pieces=2, resident=1),
    "gelu": Tiling(128, 256, 64, warps=8, stages=4, pieces=2, resident=1),
    "add": Tiling(128, 256, 64, warps=8, stages=4, pieces=4, resident=1, group=1, reduces=True),
}
# It fits the 99 KB of shared memory that the smallest of these GPUs have.
PORTABLE = Tiling(128, 128, 32, warps=8, stages=4, pieces=2)


def choose_tiling(generation: int, epilogue: str) -> Tiling:
    return HOPPER[epilogue] if generation == 9 else replace(PORTABLE, tma=generation > 9)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    multiply(x, weight, bias, out, "gelu" if gelu else "none")
    return out


def add_linear(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Adds the layer's result to `residual` in place, without rounding it to `x`'s type first."""
    multiply(x, weight, bias, residual, "add")


def multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    epilogue: str,
    tiling: Tiling | None = None,
) -> None:
    """Rows must be contiguous, and a multiple of 16 bytes long."""
    generation, multiprocessors = _describe(x.device)
    tiling = tiling or choose_tiling(generation, epilogue)
    tiles = triton.cdiv(len(x), tiling.rows) * triton.cdiv(len(weight), tiling.columns)
    programs = min(tiles, tiling.resident * multiprocessors or tiles)
    operands: list[Tensor | TensorDescriptor] = [x, weight, out]
    if tiling.tma:
        operands = list(map(TensorDescriptor.from_tensor, (x, weight, out), tiling.blocks))
    linear_kernel[(programs,)](
        *operands,
        bias,
        len(x),
        **constants(tiling, epilogue, *weight.shape),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def constants(tiling: Tiling, epilogue: str, outputs: int, inputs: int) -> dict[str, object]:
    return {
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "EPILOGUE": "reduce" if epilogue == "add" and tiling.reduces else epilogue,
        "ROWS": tiling.rows,
        "COLUMNS": tiling.columns,
        "DEPTH": tiling.depth,
        "PIECE": tiling.columns // tiling.pieces,
        "TMA": tiling.tma,
        "GROUP": tiling.group,
        "RESIDENT": tiling.resident > 0,
    }


@cache
def _describe(device: torch.device) -> tuple[int, int]:
    """The generation and the multiprocessors. A CPU is for Triton's interpreter."""
    if device.type == "cpu":
        return 0, 2
    properties = torch.cuda.get_device_properties(device)
    return properties.major, properties.multi_processor_count


@triton.jit(do_not_specialize=["tokens"])
def linear_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    bias: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECE: tl.constexpr,
    TMA: tl.constexpr,
    GROUP: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    if not TMA:  # These become vector loads. Descriptors from the host would become scalar ones.
        x = tl.make_tensor_descriptor(x, [tokens, INPUTS], [INPUTS, 1], [ROWS, DEPTH])
        weight = tl.make_tensor_descriptor(weight, [OUTPUTS, INPUTS], [INPUTS, 1], [COLUMNS, DEPTH])
        out = tl.make_tensor_descriptor(out, [tokens, OUTPUTS], [OUTPUTS, 1], [ROWS, PIECE])
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(OUTPUTS, COLUMNS)
    # Flattening lets the next tile's loads begin during this tile's epilogue.
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=RESIDENT):
        first, within = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
        height = tl.minimum(down - first, GROUP)
        row, column = (first + within % height) * ROWS, within // height * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range((INPUTS + DEPTH - 1) // DEPTH):
            left, right = x.load([row, step * DEPTH]), weight.load([column, step * DEPTH])
            total = tl.dot(left, right.T, total)
        _finish(total, bias, out, row, column, OUTPUTS, EPILOGUE)


@triton.jit
def _finish(
    total: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    OUTPUTS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = total.shape[1]
    if out.block_shape[1] < WIDTH:
        left, right = total.reshape(total.shape[0], 2, WIDTH // 2).permute(0, 2, 1).split()
        _finish(left, bias, out, row, column, OUTPUTS, EPILOGUE)
        _finish(right, bias, out, row, column + WIDTH // 2, OUTPUTS, EPILOGUE)
    else:
        if bias is not None:
            columns = column + tl.arange(0, WIDTH)
            total += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)[None, :]
        if EPILOGUE == "gelu":
            total = _gelu(total)
        if EPILOGUE == "add":
            total += out.load([row, column])
        if EPILOGUE == "reduce":
            out.atomic_add([row, column], total)  # Once for each element, so in no varying order.
        else:
            out.store([row, column], total.to(out.dtype))


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """The erf form to within 1e-6, in a third of the instructions that `tl.erf` takes.

    GELU is max(x, 0) - |x| Φ(-|x|). The polynomial is a minimax fit of log2 Φ(-a) from 0 to 6.
    """
    a = tl.minimum(tl.abs(x), 6.0, propagate_nan=tl.PropagateNan.ALL)
    exponent = -0.000473309288 * a + 0.00708455713
    exponent = exponent * a - 0.0518273827
    exponent = exponent * a - 0.459992439
    exponent = exponent * a - 1.15078785
    exponent = exponent * a - 1.00003762
    return tl.maximum(x, 0.0) - a * tl.exp2(exponent)
