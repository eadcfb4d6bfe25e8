"""Builds a family's class with a checkpoint's weights, and runs its encoder or its decoder."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.extras import import_extra
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.failures import cause_of
from pipeline.model.hardware import choose_device
from pipeline.model.library.weights import mismatch
from pipeline.model.patches import Normalizer
from pipeline.model.spec import NOT_FINITE
from pipeline.wording import some

if TYPE_CHECKING:
    from pipeline.model.library.spec import LibrarySpec

ENCODER_PARTS = "encoder.", "quant_conv."
DECODER_PARTS = "decoder.", "post_quant_conv."
# A CPU is fastest when the scores fit its cache. On a GPU the bound is for memory.
_MOST_SCORES = {"cpu": 1 << 21, "cuda": 1 << 27}
_LEAST_CHUNK_TOKENS = 256
# Stable Diffusion's first VAEs were saved before `diffusers` renamed these layers.
_RENAMED = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD_NAME = re.compile(rf"(?<=\.attentions\.0\.)({'|'.join(_RENAMED)})(?=\.)")


class LibraryEncoder:
    """A `shaped.Encode`. Whatever the network's type, codes are scored in float32."""

    def __init__(
        self, spec: LibrarySpec, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._spec, self._dtype = spec, dtype
        self._model = load_model(spec, checkpoint, device, dtype, without=DECODER_PARTS)
        self._normalize = Normalizer(spec.normalization, device)

    def __call__(self, pixels: Tensor) -> Tensor:
        spec, (count, height, width, _) = self._spec, pixels.shape
        values = self._normalize(pixels).view(count, 3, height, width).to(self._dtype)
        features = spec.family.features(self._model, values)
        if features.shape[-2:] != (height // spec.patch_size, width // spec.patch_size):
            raise mismatch(spec.name, f"does not give a token for {spec.patch_size} pixels a side")
        if spec.codebook_size is None:
            return features[:, : 1 if spec.mean_only else 2].half()
        tokens = features.float().transpose(0, 1).flatten(1)[None, :, :, None]
        step = max(_LEAST_CHUNK_TOKENS, _MOST_SCORES[pixels.device.type] // spec.codebook_size)
        ids = [spec.family.quantize(self._model, each).flatten() for each in tokens.split(step, 2)]
        is_finite = features.isfinite().all(1)
        return torch.cat(ids).view(is_finite.shape).where(is_finite, NOT_FINITE)


class LibraryDecoder:
    """From one image's stored ids or latents to uint8 [height, width, 3], in float32."""

    def __init__(self, spec: LibrarySpec) -> None:
        checkpoint = Checkpoint(spec.weights.folder, spec.weights.files)
        self._spec, self._device = spec, choose_device(None)
        self._model = load_model(spec, checkpoint, self._device, torch.float32, ENCODER_PARTS)

    @torch.no_grad()
    def __call__(self, grid: np.ndarray) -> np.ndarray:
        is_latent, rule = self._spec.codebook_size is None, self._spec.normalization
        values = grid[0].astype(np.float32) if is_latent else grid.astype(np.int64)
        drawn = self._spec.family.decode(self._model, torch.tensor(values[None]).to(self._device))
        pixels = drawn[0].permute(1, 2, 0).cpu().numpy() * rule.image_std + rule.image_mean
        return (pixels / rule.rescale_factor).round().clip(0, 255).astype(np.uint8)


def load_model(
    spec: LibrarySpec,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    without: tuple[str, ...],
) -> Any:
    """The parts named in `without` get no weights. The rest must match tensor for tensor."""

    def is_needed(key: str) -> bool:
        return not key.startswith(without) and not key.endswith(".num_batches_tracked")

    model, prefix = _build(spec), spec.weights.prefix
    wanted = {key: each.shape for key, each in model.state_dict().items() if is_needed(key)}
    stored = {
        _OLD_NAME.sub(lambda old: _RENAMED[old[0]], key): key
        for key in filter(is_needed, spec.weights.tensors)
    }
    if missing := [prefix + key for key in wanted if key not in stored]:
        raise mismatch(spec.name, f"lacks the tensor {some(missing, 1)}")
    if surplus := [prefix + stored[key] for key in stored if key not in wanted]:
        place = f"has no place in {spec.family.class_name}"
        raise mismatch(spec.name, f"has the tensor {some(surplus, 1)}, which {place}")
    state = {}
    for key, shape in wanted.items():
        name, is_codebook = prefix + stored[key], key.startswith("quantize.")
        state[key] = checkpoint.load(name, torch.float32 if is_codebook else dtype, device)
        if (found := state[key].shape) != shape:
            raise mismatch(spec.name, f"has {name} of shape {list(found)}, not {list(shape)}")
    model.load_state_dict(state, strict=False, assign=True)
    model.requires_grad_(False).eval()
    spec.family.prepare(model)
    return model


def _build(spec: LibrarySpec) -> Any:
    """From the class and the configuration alone, so that nothing is fetched or run."""
    family = spec.family
    library = import_extra(family.library, "encoders")
    if not hasattr(library, family.class_name):
        raise UsageError(
            f"{spec.name} needs {family.class_name}, which {family.library} {library.__version__} "
            f"lacks. Upgrade it: pip install --upgrade {family.library}"
        )
    network = getattr(library, family.class_name)
    try:
        with torch.device("meta"):
            if family.library == "diffusers":
                return network.from_config(dict(spec.config))
            return network(network.config_class(**spec.config))
    except Exception as error:  # A bad setting fails wherever the library first uses it.
        fault = f"has settings that {family.class_name} refuses ({cause_of(error)})"
        raise mismatch(spec.name, fault) from error
