"""The vision transformer, over images packed one after another with no padding.

The blocks' matrix multiplications take `dtype`. The patch layer, the residual stream and the norms
are always float32: rounding the patch layer would cause a third of fp16's changed ids.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.model.config import ENCODER_PREFIX, TokenizerConfig
from pipeline.model.hardware import release_freed_memory
from pipeline.model.llada.attention import Boundaries, choose_attention, find_boundaries
from pipeline.model.llada.fused import FusedLayers
from pipeline.model.llada.linear import Linear, arrange
from pipeline.model.patches import Grid


class Block(nn.Module):
    """A pre-norm block, as the two halves on either side of attention.

    Neither half knows where an image ends, so one compiled graph serves every batch. Each takes
    the stream `x` with an `update` still to be added, so that add, norm and cast fuse.
    """

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        hidden, wide, bias = config.hidden_size, config.intermediate_size, config.attention_bias
        self.norm1 = nn.LayerNorm(hidden, config.layer_norm_eps)
        self.qkv = Linear(hidden, 3 * hidden, bias)
        self.proj = Linear(hidden, hidden, bias)
        self.norm2 = nn.LayerNorm(hidden, config.layer_norm_eps)
        self.fc1 = Linear(hidden, wide)
        self.fc2 = Linear(wide, hidden)
        self.activation = config.hidden_act
        self.may_overflow = False

    def before_attention(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        x = x + update
        return x, self.qkv(self.norm1(x).to(update.dtype))

    def after_attention(self, x: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        x = x + self.proj(attended)
        return x, self.fc2(self.fc1(self.norm2(x).to(attended.dtype), self.activation))


Half = Callable[[Block, Tensor, Tensor], tuple[Tensor, Tensor]]
Load = Callable[[str, torch.dtype], Tensor]  # A checkpoint's tensor, on the device.


class Encoder:
    def __init__(
        self,
        config: TokenizerConfig,
        load: Load,
        device: torch.device,
        dtype: torch.dtype,
        plain_weights: bool = False,
    ) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        patch_layer = f"{ENCODER_PREFIX}patch_embed.proj"
        self.patch_weight = load(f"{patch_layer}.weight", torch.float32).flatten(1)
        self.patch_bias = load(f"{patch_layer}.bias", torch.float32)
        table = load(f"{ENCODER_PREFIX}embeddings.position_embedding.weight", torch.float32)
        self.positions = PositionTables(table)
        self.blocks = [
            _load_block(config, index, load, dtype, plain_weights) for index in range(config.depth)
        ]
        self.attention = choose_attention(device, dtype, config.num_heads, config.head_dim)
        # Replaced by their compiled forms, which all blocks share.
        self.before_attention: Half = Block.before_attention
        self.after_attention: Half = Block.after_attention
        self.fused: FusedLayers | None = None

    def __call__(self, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        """float32 [tokens, hidden], from normalised patches. It never waits for the device."""
        lengths = [rows * columns for rows, columns in grids]
        bounds = find_boundaries(lengths, self.device, self.attention.static_shapes)
        x = torch.cat([self.positions[grid] for grid in grids])
        pixels = pixels.float()
        if bounds.filler:
            x, pixels = (F.pad(rows, (0, 0, 0, bounds.filler)) for rows in (x, pixels))
        if self.fused:
            self.fused.add_patches(x, pixels)
            for block in self.blocks:
                self.fused.add_block(x, block, partial(self._attend, block, bounds))
            return x[: sum(lengths)]
        x += F.linear(pixels, self.patch_weight, self.patch_bias)
        update = torch.zeros_like(x, dtype=self.dtype)
        for block in self.blocks:
            x, qkv = self.before_attention(block, x, update)
            x, update = self.after_attention(block, x, self._attend(block, bounds, qkv))
        return (x + update)[: sum(lengths)]

    def _attend(self, block: Block, bounds: Boundaries, qkv: Tensor) -> Tensor:
        heads = 3, self.config.num_heads, self.config.head_dim
        attended = self.attention.run(qkv.unflatten(1, heads), bounds).flatten(1).contiguous()
        if block.may_overflow:
            # Attention turns an infinite query or key into zeros, which would hide it.
            return attended.where(qkv.isfinite().all(1, keepdim=True), torch.nan)
        return attended


class PositionTables:
    """The position table, resampled for each shape of grid. Not for two threads at once.

    It keeps the tables used last, up to `max_bytes`.
    """

    def __init__(self, table: Tensor, max_bytes: int = 256_000_000) -> None:
        side = math.isqrt(len(table))
        # Channels stay last in memory, which selects the kernel that suits thousands of them.
        self._square = table.view(1, side, side, -1).permute(0, 3, 1, 2)
        self._tables: OrderedDict[Grid, Tensor] = OrderedDict()
        self._max_bytes = max_bytes
        self.held_bytes = 0

    def __getitem__(self, grid: Grid) -> Tensor:
        """float32 [rows × columns, hidden]."""
        if grid in self._tables:
            self._tables.move_to_end(grid)
            return self._tables[grid]
        sampled = F.interpolate(self._square, grid, mode="bilinear", align_corners=False)
        table = self._tables[grid] = sampled.permute(0, 2, 3, 1).flatten(0, 2)
        self.held_bytes += table.nbytes
        while self.held_bytes > self._max_bytes:
            self.held_bytes -= self._tables.popitem(last=False)[1].nbytes
        return table


_GROUPS = {"qkv": "attn.", "proj": "attn.", "fc1": "mlp.", "fc2": "mlp."}


def _load_block(
    config: TokenizerConfig, index: int, load: Load, dtype: torch.dtype, plain_weights: bool
) -> Block:
    with torch.device("meta"):
        block = Block(config)
    state = {}
    for key in block.state_dict():
        group = _GROUPS.get(key.partition(".")[0], "")
        name = f"{ENCODER_PREFIX}blocks.{index}.{group}{key}"
        state[key] = load(name, dtype if group else torch.float32)
        if state[key].ndim == 2 and not plain_weights:  # The compiler and our kernels need those.
            state[key] = arrange(state[key])
    block.load_state_dict(state, assign=True)
    block.requires_grad_(False).eval()
    if dtype == torch.float16:
        block.may_overflow = not _largest_qkv(block) < torch.finfo(dtype).max / 2
    release_freed_memory()
    return block


def _largest_qkv(block: Block) -> float:
    """A bound for any input, since a normalised row is never longer than the root of its width."""
    gain, shift = block.norm1.weight * block.qkv.in_features**0.5, block.norm1.bias
    weight = block.qkv.weight.float()
    centre = weight @ shift + (0 if block.qkv.bias is None else block.qkv.bias)
    outputs, inputs = (weight * gain).norm(dim=1) + centre.abs(), gain.abs() + shift.abs()
    return torch.cat([outputs, inputs]).max().item()
