"""A checkpoint's two JSON files, and what follows from them: tensor shapes and cost."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from pipeline.errors import UsageError

CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
ENCODER_PREFIX = "model.visual."
QUANTIZER_PREFIX = "model.vqmodel."

ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu", "relu", "silu")
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

_VISION_SIZES = (
    "hidden_size",
    "intermediate_size",
    "depth",
    "num_heads",
    "patch_size",
    "image_size",
)
_QUANTIZER_SIZES = ("num_embeddings", "embed_dim")


@dataclass(frozen=True)
class Normalization:
    """A pixel becomes `(x * rescale_factor - image_mean) / image_std`."""

    rescale_factor: float = 1 / 255
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class TokenizerConfig:
    """The defaults are the published model's."""

    hidden_size: int = 1536
    intermediate_size: int = 6144
    depth: int = 40
    num_heads: int = 16
    patch_size: int = 16
    image_size: int = 2048
    num_embeddings: int = 16384
    embed_dim: int = 2048
    attention_bias: bool = True
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu"
    normalization: Normalization = Normalization()

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    def flops(self, tokens: int) -> float:
        """The floating-point operations in the matrix products for one image."""
        hidden = self.hidden_size
        block = 4 * hidden**2 + 2 * hidden * self.intermediate_size + 2 * hidden * tokens
        ends = hidden * (3 * self.patch_size**2 + self.num_embeddings)
        return 2.0 * tokens * (self.depth * block + ends)

    def describe(self) -> dict[str, Any]:
        """Every value that decides ids. Recipes store this, so a key is never renamed."""
        values = asdict(self)
        for key, value in values.pop("normalization").items():
            values[key] = list(value) if isinstance(value, tuple) else value
        return dict(sorted(values.items()))

    def as_files(self) -> dict[str, dict[str, Any]]:
        """The content of the two JSON files, by file name."""
        values = self.describe()
        pixels = {key: values.pop(key) for key in asdict(self.normalization)}
        pixels |= {"do_rescale": True, "do_normalize": True, "patch_size": self.patch_size}
        quantizer = {key: values.pop(key) for key in _QUANTIZER_SIZES}
        return {
            CONFIG_FILE: {
                "vision_config": values | {"in_channels": 3, "spatial_merge_size": 1},
                "vq_config": quantizer | {"latent_channels": self.hidden_size},
            },
            PREPROCESSOR_FILE: pixels | {"temporal_patch_size": 1, "merge_size": 1},
        }

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that encoding needs, by their names in the checkpoint."""
        hidden, wide, patch = self.hidden_size, self.intermediate_size, self.patch_size
        shapes: dict[str, tuple[int, ...]] = {}

        def layer(name: str, *shape: int, bias: bool = True) -> None:
            shapes[f"{name}.weight"] = shape
            if bias:
                shapes[f"{name}.bias"] = shape[:1]

        positions = (self.image_size // patch) ** 2
        layer(f"{ENCODER_PREFIX}patch_embed.proj", hidden, 3, patch, patch)
        layer(f"{ENCODER_PREFIX}embeddings.position_embedding", positions, hidden, bias=False)
        for index in range(self.depth):
            block = f"{ENCODER_PREFIX}blocks.{index}"
            layer(f"{block}.norm1", hidden)
            layer(f"{block}.attn.qkv", 3 * hidden, hidden, bias=self.attention_bias)
            layer(f"{block}.attn.proj", hidden, hidden, bias=self.attention_bias)
            layer(f"{block}.norm2", hidden)
            layer(f"{block}.mlp.fc1", wide, hidden)
            layer(f"{block}.mlp.fc2", hidden, wide)
        codebook = self.num_embeddings, self.embed_dim
        layer(f"{QUANTIZER_PREFIX}quant_conv", self.embed_dim, hidden, 1, 1)
        layer(f"{QUANTIZER_PREFIX}quantize.embedding", *codebook, bias=False)
        return shapes


def parse_config(model: Mapping[str, Any], pixels: Mapping[str, Any], name: str) -> TokenizerConfig:
    """From the content of the two JSON files of the model called `name`."""
    vision = _Keys.section(model, "vision_config", f"{CONFIG_FILE} of {name}")
    quantizer = _Keys.section(model, "vq_config", vision.file)
    values: dict[str, Any] = {key: vision.size(key) for key in _VISION_SIZES}
    values |= {key: quantizer.size(key) for key in _QUANTIZER_SIZES}
    patch_size, normalization = parse_preprocessor(pixels, name, values["patch_size"])
    config = TokenizerConfig(
        **values,
        attention_bias=vision.flag("attention_bias"),
        layer_norm_eps=vision.positive("layer_norm_eps", 1e-6),
        hidden_act=vision.choice("hidden_act", ACTIVATIONS),
        normalization=normalization,
    )
    vision.choice("in_channels", (3,))
    vision.choice("spatial_merge_size", (1,))
    if patch_size != config.patch_size:
        raise vision.refuse("patch_size", f"{patch_size}, as in {PREPROCESSOR_FILE}")
    if config.image_size < patch_size:
        raise vision.refuse("image_size", f"at least patch_size, {patch_size}")
    if config.hidden_size % config.num_heads:
        raise vision.refuse("num_heads", f"a divisor of hidden_size, {config.hidden_size}")
    if quantizer.size("latent_channels") != config.hidden_size:
        raise quantizer.refuse("latent_channels", f"hidden_size, {config.hidden_size}")
    return config


def parse_preprocessor(
    content: Mapping[str, Any], name: str, patch_size: int | None = None
) -> tuple[int, Normalization]:
    """The patch size and the normalization. A step that is turned off becomes its identity."""
    keys = _Keys(content, f"{PREPROCESSOR_FILE} of {name}")
    keys.choice("merge_size", (1,))
    keys.choice("temporal_patch_size", (1,))
    rescale = keys.positive("rescale_factor", 1 / 255) if keys.flag("do_rescale") else 1.0
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    if keys.flag("do_normalize"):
        mean, std = keys.channels("image_mean", CLIP_MEAN), keys.channels("image_std", CLIP_STD)
    if min(std) <= 0:
        raise keys.refuse("image_std", "above zero")
    return keys.size("patch_size", patch_size), Normalization(rescale, mean, std)


@dataclass(frozen=True)
class _Keys:
    """Typed access to a JSON object, with errors that name the file and the key."""

    values: Mapping[str, Any]
    file: str

    @staticmethod
    def section(content: Mapping[str, Any], key: str, file: str) -> _Keys:
        values = content.get(key, content)
        if not isinstance(values, Mapping):
            raise _Keys(content, file).refuse(key, "an object")
        return _Keys(values, file)

    def refuse(self, key: str, wanted: str) -> UsageError:
        found = f"has {key} = {self.values[key]!r}" if key in self.values else f"lacks {key}"
        return UsageError(
            f"{self.file} {found}, which must be {wanted}. "
            "Correct the file, or choose another model."
        )

    def size(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 1:
            raise self.refuse(key, "a whole number above zero")
        return value

    def positive(self, key: str, default: float) -> float:
        value = self.values.get(key, default)
        if not _is_number(value) or value <= 0:
            raise self.refuse(key, "a number above zero")
        return float(value)

    def flag(self, key: str) -> bool:
        return bool(self.choice(key, (True, False)))

    def choice(self, key: str, allowed: tuple[Any, ...]) -> Any:
        """The first of `allowed` is the default."""
        value = self.values.get(key, allowed[0])
        if value not in allowed:
            raise self.refuse(key, " or ".join(map(str, allowed)))
        return value

    def channels(self, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        value = self.values.get(key, default)
        values = value if isinstance(value, list | tuple) else [value] * 3
        if len(values) != 3 or not all(map(_is_number, values)):
            raise self.refuse(key, "one number or three")
        return tuple(map(float, values))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
