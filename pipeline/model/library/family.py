"""What a family says about its library's class. The defaults suit a VQGAN in `transformers`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline.model.config import Normalization, parse_preprocessor

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.model.library.weights import Weights

WEIGHT_NAMES = {"transformers": "model", "diffusers": "diffusion_pytorch_model"}
CODEBOOK = "quantize.embedding.weight"

Settings = Mapping[str, Any]


class Family(ABC):
    """It has no state, and its module imports no torch. `model` is an instance of the class."""

    name: str
    class_name: str
    kinds: tuple[str, ...]
    """The `model_type` or `_class_name` of its checkpoints."""
    library = "transformers"
    section = "vq_config"
    """The tokenizer's part of a language model's configuration."""
    prefixes: tuple[str, ...] = ("model.vqmodel.", "vqmodel.")
    """Of its tensors in a language model's checkpoint. A tokenizer that is saved alone has none."""
    has_decoder = False
    pixels = Normalization()
    """Where the checkpoint has no image processor."""

    @abstractmethod
    def view(self, config: Settings, processor: Settings) -> str: ...

    def normalization(self, processor: Settings, name: str) -> Normalization:
        return parse_preprocessor({**vars(self.pixels), **processor}, name, patch_size=1)[1]

    def gpu_precision(self, config: Settings) -> str:
        """Half types change some ids, so they are never the default."""
        return "fp32"

    def latent_facts(self, config: Settings, weights: Weights) -> dict[str, Any]:
        """For the recipe of a family that gives latents. Those of ids have none."""
        return {}

    def prepare(self, model: Any) -> None:  # noqa: B027
        """Changes the model once its weights are loaded."""

    def features(self, model: Any, pixels: Tensor) -> Tensor:
        """[images, channels, rows, columns] for the quantizer, or else the latents."""
        return model.quant_conv(model.encoder(pixels))

    def quantize(self, model: Any, features: Tensor) -> Tensor:
        """The ids of float32 features [1, channels, tokens, 1], in any shape."""
        return model.quantize(features)[2]

    def decode(self, model: Any, grid: Tensor) -> Tensor:
        """Normalised pixels, from ids [1, rows, columns] or means [1, channels, rows, columns]."""
        raise NotImplementedError
