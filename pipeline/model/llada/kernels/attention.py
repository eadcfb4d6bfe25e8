"""Flash attention within each image of a packed batch, with no plan to build for a new shape.

Triton's blocks are powers of two, so a head is taken in two parts: 96 as 64 and 32.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


@dataclass(frozen=True)
class AttentionTiling:
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    """A limit for each thread, so that two programs share a multiprocessor."""


HOPPER = AttentionTiling(128, 64, warps=8, stages=3, registers=128)


def attend(
    qkv: Tensor, offsets: Tensor, longest: int, tiling: AttentionTiling | None = None
) -> Tensor:
    """[tokens, heads, dim] from [tokens, 3, heads, dim]. `offsets` are the images' bounds."""
    tiling = tiling or HOPPER
    tokens, _, heads, dim = qkv.shape
    out, rows = qkv.new_empty(tokens, heads, dim), qkv.flatten(1)
    front = triton.next_power_of_2(dim) // 2
    descriptors = (
        TensorDescriptor.from_tensor(rows, [height, width])
        for height in (tiling.queries, tiling.keys)
        for width in (front, dim - front)
    )
    attention_kernel[triton.cdiv(longest, tiling.queries), heads, len(offsets) - 1](
        *descriptors,
        out,
        offsets,
        dim**-0.5 / math.log(2),
        heads * dim,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers,
    )
    return out


@triton.jit
def attention_kernel(
    q_front: tl.tensor_descriptor,
    q_back: tl.tensor_descriptor,
    kv_front: tl.tensor_descriptor,
    kv_back: tl.tensor_descriptor,
    out: tl.tensor,
    offsets: tl.tensor,
    scale: tl.tensor,
    HIDDEN: tl.constexpr,
) -> None:
    QUERIES: tl.constexpr = q_front.block_shape[0]
    KEYS: tl.constexpr = kv_front.block_shape[0]
    FRONT: tl.constexpr = q_front.block_shape[1]
    BACK: tl.constexpr = q_back.block_shape[1]
    start, end = tl.load(offsets + tl.program_id(2)), tl.load(offsets + tl.program_id(2) + 1)
    row, column = start + tl.program_id(0) * QUERIES, tl.program_id(1) * (FRONT + BACK)
    if row < end:
        q = q_front.load([row, column]), q_back.load([row, column + FRONT])
        kv = kv_front, kv_back
        state = (
            tl.zeros((QUERIES, FRONT), tl.float32),
            tl.zeros((QUERIES, BACK), tl.float32),
            tl.full((QUERIES,), float("-inf"), tl.float32),
            tl.zeros((QUERIES,), tl.float32),
        )
        rest = end - (end - start) % KEYS
        for key in range(start, rest, KEYS):
            state = _attend_block(state, q, kv, key, end, column, scale, HIDDEN, False)
        if rest < end:
            state = _attend_block(state, q, kv, rest, end, column, scale, HIDDEN, True)
        front, back, _, total = state
        rows, share = row + tl.arange(0, QUERIES)[:, None], 1 / total[:, None]
        head = out + rows.to(tl.int64) * HIDDEN + column
        tl.store(head + tl.arange(0, FRONT)[None, :], front * share, rows < end)
        tl.store(head + FRONT + tl.arange(0, BACK)[None, :], back * share, rows < end)


@triton.jit
def _attend_block(
    state: tl.tuple,
    q: tl.tuple,
    kv: tl.tuple,
    key: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    scale: tl.tensor,
    HIDDEN: tl.constexpr,
    LAST: tl.constexpr,
) -> tl.tuple:
    """One step of the online softmax. The last block reaches into the next image."""
    front, back, highest, total = state
    FRONT: tl.constexpr = front.shape[1]
    scores = tl.dot(q[0], kv[0].load([key, column + HIDDEN]).T)
    scores = tl.dot(q[1], kv[1].load([key, column + HIDDEN + FRONT]).T, scores)
    inside = key + tl.arange(0, scores.shape[1]) < end
    if LAST:
        scores = tl.where(inside[None, :], scores, float("-inf"))
    higher = tl.maximum(highest, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(highest - higher)
    total = total * decay + tl.sum(weights, 1)
    v_front = kv[0].load([key, column + 2 * HIDDEN])
    v_back = kv[1].load([key, column + 2 * HIDDEN + FRONT])
    if LAST:  # A weight of zero would not hide a neighbour's NaN.
        v_front = tl.where(inside[:, None], v_front, tl.zeros_like(v_front))
        v_back = tl.where(inside[:, None], v_back, tl.zeros_like(v_back))
    weights = weights.to(v_front.dtype)
    front, back = front * decay[:, None], back * decay[:, None]
    return tl.dot(weights, v_front, front), tl.dot(weights, v_back, back), higher, total
