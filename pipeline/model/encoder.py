"""The vision transformer, over images packed one after another with no padding.

Matrix products take `dtype`. The residual stream and the norms are always float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.model.attention import choose_attention
from pipeline.model.config import ENCODER_PREFIX, TokenizerConfig
from pipeline.model.hardware import release_freed_memory
from pipeline.model.packing import pack
from pipeline.model.patches import Grid
from pipeline.model.positions import PositionTables
from pipeline.model.products import Linear, arrange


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
        self.needs_watching = False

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
        compilable: bool = False,
    ) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self.patch_weight = load(f"{ENCODER_PREFIX}patch_embed.proj.weight", dtype).flatten(1)
        self.patch_bias = load(f"{ENCODER_PREFIX}patch_embed.proj.bias", dtype)
        table = load(f"{ENCODER_PREFIX}embeddings.position_embedding.weight", torch.float32)
        self.positions = PositionTables(table)
        self.blocks = [
            _load_block(config, index, load, dtype, compilable) for index in range(config.depth)
        ]
        self.attention = choose_attention(device, dtype, config.num_heads, config.head_dim)
        # Replaced by their compiled forms, which all blocks share.
        self.before_attention: Half = Block.before_attention
        self.after_attention: Half = Block.after_attention

    def __call__(self, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        """float32 [tokens, hidden], from normalised patches. It never waits for the device."""
        lengths = [rows * columns for rows, columns in grids]
        packing = pack(lengths, self.device, self.attention.steady)
        heads = 3, self.config.num_heads, self.config.head_dim
        x = torch.cat([self.positions[grid] for grid in grids])
        update = F.linear(pixels.to(self.dtype), self.patch_weight, self.patch_bias)
        if packing.filler:
            x, update = (F.pad(rows, (0, 0, 0, packing.filler)) for rows in (x, update))
        for block in self.blocks:
            x, qkv = self.before_attention(block, x, update)
            if block.needs_watching:
                # Attention turns an infinite query or key into zeros, which would hide it.
                x = x.where(qkv.isfinite().all(1, keepdim=True), torch.nan)
            attended = self.attention.run(qkv.unflatten(1, heads), packing)
            x, update = self.after_attention(block, x, attended.flatten(1).contiguous())
        return (x + update)[: len(pixels)]


_GROUPS = {"qkv": "attn.", "proj": "attn.", "fc1": "mlp.", "fc2": "mlp."}


def _load_block(
    config: TokenizerConfig, index: int, load: Load, dtype: torch.dtype, compilable: bool
) -> Block:
    with torch.device("meta"):
        block = Block(config)
    state = {}
    for key in block.state_dict():
        group = _GROUPS.get(key.partition(".")[0], "")
        name = f"{ENCODER_PREFIX}blocks.{index}.{group}{key}"
        state[key] = load(name, dtype if group else torch.float32)
        if state[key].ndim == 2 and not compilable:  # The compiler takes only plain weights.
            state[key] = arrange(state[key])
    block.load_state_dict(state, assign=True)
    block.requires_grad_(False).eval()
    if dtype == torch.float16:
        block.needs_watching = not _largest_qkv(block) < torch.finfo(dtype).max / 2
    release_freed_memory()
    return block


def _largest_qkv(block: Block) -> float:
    """A bound for any input, since a normalised row is never longer than the root of its width."""
    gain, shift = block.norm1.weight * block.qkv.in_features**0.5, block.norm1.bias
    weight = block.qkv.weight.float()
    centre = weight @ shift + (0 if block.qkv.bias is None else block.qkv.bias)
    outputs, inputs = (weight * gain).norm(dim=1) + centre.abs(), gain.abs() + shift.abs()
    return torch.cat([outputs, inputs]).max().item()
