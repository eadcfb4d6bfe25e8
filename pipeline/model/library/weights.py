"""Finds a tokenizer's tensors in a checkpoint, and reads its sizes off their shapes.

A saved configuration leaves out whatever equals the library's defaults, and the driver does not
import the library. The files' headers leave out nothing.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.errors import UsageError
from pipeline.model.header import FLOAT_BYTES, StoredTensor
from pipeline.model.library.family import WEIGHT_NAMES, Family
from pipeline.model.source import find_weight_files, read_headers
from pipeline.storage.folders import Folder

_STAGE = re.compile(r"\.(?:down|stages|down_blocks)\.(\d+)\.")
_HALVING = re.compile(
    r"\.(downsample\.conv|downsamplers\.0\.conv|resample\.1|down_blocks\.\d+\.\d+\.conv"
    r"|conv_in\.conv)\.weight$"
)
_SOFTMAX_QUERY = re.compile(r"(\.(q|q_proj|query|to_qkv)|attentions\.\d+\.to_q)\.weight$")


@dataclass(frozen=True)
class Weights:
    folder: Folder
    files: tuple[str, ...]
    prefix: str
    tensors: Mapping[str, tuple[str, StoredTensor]]
    """By name without the prefix: the file, and the place in it."""

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self.tensors or not self.tensors[key][1].shape:
            raise mismatch(self.folder.name, f"lacks the tensor {self.prefix}{key}")
        return self.tensors[key][1].shape

    def values(self, key: str) -> np.ndarray:
        """A small tensor, in float32. This reads its file up to the tensor's end."""
        self.shape(key)
        file, tensor = self.tensors[key]
        if tensor.dtype not in FLOAT_BYTES:
            raise mismatch(self.folder.name, f"has {key} as {tensor.dtype}, not as floats")
        data = self.folder.read(file, tensor.end)[tensor.start :]
        if tensor.dtype == "BF16":
            return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
        return np.frombuffer(data, f"<f{FLOAT_BYTES[tensor.dtype]}").astype(np.float32)

    @property
    def patch_size(self) -> int:
        return 1 << sum(bool(_HALVING.search(key)) for key in self._layers)

    def cost(self) -> tuple[float, float]:
        """The encoder's FLOPs for each token, and for each pair of tokens in attention."""
        halvings = [_stage(key) for key in self._layers if _HALVING.search(key)]
        per_token = per_pair = 0.0
        for key, shape in self._layers.items():
            still_to_halve = sum(stage >= _stage(key) for stage in halvings)
            positions = 4 ** (still_to_halve - bool(_HALVING.search(key)))
            # Of a kernel with a time axis, only one slice meets a still image.
            per_token += 2 * positions * math.prod(shape[:2]) * math.prod(shape[2:][-2:])
            if _SOFTMAX_QUERY.search(key):
                per_pair += 4 * positions**2 * shape[1]
        return per_token, per_pair

    @property
    def _layers(self) -> dict[str, tuple[int, ...]]:
        parts = "encoder.", "quant_conv.", "quantize."
        return {
            key: tensor.shape
            for key, (_, tensor) in self.tensors.items()
            if key.startswith(parts) and key.endswith(".weight") and len(tensor.shape) > 1
        }


def _stage(key: str) -> float:
    found = _STAGE.search(key)
    return int(found[1]) if found else -1 if ".conv_in." in key else math.inf


def find_weights(family: Family, folder: Folder, is_alone: bool) -> Weights:
    """`is_alone` says that the checkpoint holds the tokenizer and no language model."""
    prefixes = ("",) if is_alone else family.prefixes
    files = _weight_files(folder, WEIGHT_NAMES[family.library], prefixes)
    headers = read_headers(folder, files) if files else {}
    for prefix in prefixes:
        tensors = {
            key.removeprefix(prefix): (file, tensor)
            for file, header in headers.items()
            for key, tensor in header.items()
            if key.startswith(prefix)
        }
        if any(key.startswith("encoder.") for key in tensors):
            return Weights(folder, files, prefix, tensors)
    raise mismatch(folder.name, f"has no tensors named {prefixes[0]}encoder.*")


def _weight_files(folder: Folder, name: str, prefixes: tuple[str, ...]) -> tuple[str, ...]:
    if (whole := f"{name}.safetensors") in folder.files:
        return (whole,)
    if (index := f"{whole}.index.json") in folder.files:
        return find_weight_files(folder, prefixes, index)
    if (half := f"{name}.fp16.safetensors") in folder.files:
        return (half,)
    raise UsageError(
        f"The model {folder.name} lacks its weights, {whole} or its index. Copy the whole "
        "checkpoint. Weights in a .bin file can run code, so convert those with save_pretrained."
    )


def mismatch(model: str, fault: str) -> UsageError:
    return UsageError(
        f"The model {model} {fault}. "
        "Check that its weights and its config.json are whole and belong together."
    )
