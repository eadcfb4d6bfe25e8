"""`--encoder MODULE:CLASS`: the user's own class as an `EncoderSpec`."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from traceback import extract_tb
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.errors import ShardError, ShardtokError, UsageError
from pipeline.extras import import_named
from pipeline.model.spec import ImageEncoder, LoadOptions, id_bytes, latent_bytes
from pipeline.resources import Resources
from pipeline.storage import redact

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ASSUMED_FLOPS_PER_PIXEL = 4e6
ASSUMED_CHANNELS = 16
"""Both are about those of FLUX.1's VAE. They serve `plan` alone."""


@dataclass(frozen=True)
class CustomSpec:
    own_class: str
    model: str | None
    class_version: str
    patch_size: int
    codebook_size: int | None
    default_view: str
    scaling: Mapping[str, float]
    mean_only: bool
    gpu_precision: ClassVar[str] = "fp32"
    mixes_shapes: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return redact(self.model) if self.model else self.own_class

    @property
    def version(self) -> str:
        status = os.stat(self._file) if self._file else None
        return f"{self.name} {status.st_size} {status.st_mtime_ns}" if status else self.name

    @property
    def _file(self) -> str | None:
        return self.model if self.model and os.path.isfile(self.model) else None

    def describe(self) -> dict[str, Any]:
        sizes = {"patch_size": self.patch_size, "codebook_size": self.codebook_size}
        return {"family": "custom", "version": self.class_version, **sizes, **self.scaling}

    def digest(self) -> str:
        """Of the model's content if it is one file on disk, and else of its name."""
        if not self._file:
            return hashlib.sha256(os.fsencode(self.name)).hexdigest()
        with open(self._file, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def flops(self, grid: tuple[int, int]) -> float:
        return math.prod(grid) * self.patch_size**2 * ASSUMED_FLOPS_PER_PIXEL

    def stored_bytes(self, grid: tuple[int, int]) -> int:
        if self.codebook_size is None:
            return latent_bytes(grid, ASSUMED_CHANNELS, self.mean_only)
        return id_bytes(grid, self.codebook_size)

    def load(
        self, resources: Resources, options: LoadOptions
    ) -> AbstractContextManager[ImageEncoder]:
        import torch

        from pipeline.model.shaped import open_shaped

        if options.digest not in (None, self.digest()):
            raise UsageError(
                f"{self.name} on the node {os.uname().nodename} is missing, or is not the file "
                "that the run began with. Put the same file at that path on every node."
            )
        instance_on = cache(self._instantiate)  # One instance serves both precisions.

        def load(device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
            instance = instance_on(device)

            def encode(pixels: Tensor) -> Tensor:
                autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
                with autocast, self._calling("encode(pixels)"):
                    result = instance.encode(pixels.permute(0, 3, 1, 2).contiguous())
                return self._checked(result, pixels)

            return encode

        return open_shaped(self, load, resources, options)

    def _instantiate(self, device: torch.device) -> Any:
        found = import_named("--encoder", self.own_class)
        with self._calling("__init__(model, device)"):
            return found(self.model, device)

    @contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        """Names the class's own mistakes, which on a GPU would pass for the device's failure."""
        from pipeline.model.failures import cause_of, is_device_fault, is_out_of_memory

        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) or is_device_fault(error):
                raise
            frames = [each for each in extract_tb(error.__traceback__) if each.filename != __file__]
            place = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
            raise ShardtokError(
                f"{self.own_class}.{method} raised {type(error).__name__}{place}: "
                f"{redact(cause_of(error))}"
            ) from error

    def _checked(self, result: object, pixels: Tensor) -> Tensor:
        """A copy in the stored form, since the class may write to its own tensor again."""
        import torch

        count, height, width, _ = pixels.shape
        grid = [height // self.patch_size, width // self.patch_size]

        def refuse(found: str, wanted: str) -> ShardError:
            return ShardError(
                "bad_encoder",
                f"{self.own_class}.encode gave {found} for pixels of the shape "
                f"{[count, 3, height, width]}, but must give {wanted}. Correct the class",
            )

        if not isinstance(result, torch.Tensor):
            raise refuse(f"a {type(result).__name__}", "a torch.Tensor")
        shape, found = list(result.shape), f"{result.dtype} {list(result.shape)}"
        if self.codebook_size is None:
            fits = len(shape) == 4 or (len(shape) == 5 and shape[1] == 2)
            if not (fits and result.numel() and [shape[0], *shape[-2:]] == [count, *grid]):
                ends = "channels, {}, {}".format(*grid)
                raise refuse(found, f"the shape [{count}, 2, {ends}] or [{count}, {ends}]")
            if not result.is_floating_point():
                raise refuse(found, "floats, as its codebook_size is None")
            if len(shape) == 4:
                result = torch.stack([result, torch.zeros_like(result)], 1)
            if (result[:, 1] < 0).any():
                raise refuse("a negative standard deviation", "the deviation, not its logarithm")
            return result[:, : 1 if self.mean_only else 2].detach().to(torch.float16, copy=True)
        if shape != [count, *grid]:
            raise refuse(found, f"the shape {[count, *grid]}")
        if result.is_floating_point() or result.is_complex() or result.dtype == torch.bool:
            raise refuse(found, "integers")
        ids = result.to(torch.int64, copy=True)
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= self.codebook_size:
            wanted = f"ids in the range 0 to {self.codebook_size - 1:,}"
            raise refuse(f"the id {lowest if lowest < 0 else highest:,}", wanted)
        return ids


def locate_custom(own_class: str, model: str | None, mean_only: bool) -> CustomSpec:
    """Imports the class and reads its attributes. Only workers make an instance."""
    found = import_named("--encoder", own_class)

    def attribute(name: str, fits: Callable[[Any], bool], wanted: str, default: Any = ...) -> Any:
        value = getattr(found, name, default)
        if value is ... or not fits(value):
            fault = f"has no {name}" if value is ... else f"has {name} = {value!r}"
            raise UsageError(
                f"--encoder {own_class} {fault}. The class must define it as {wanted}."
            )
        return value

    attribute("encode", callable, "a method that takes a batch of pixels")
    version = attribute("version", lambda value: type(value) in (str, int), 'text, such as "1"')
    patch_size = attribute("patch_size", _is_size, "the pixels for each side of a token")
    codebook_size = attribute(
        "codebook_size",
        lambda value: value is None or _is_size(value),
        "the number of codes, or as None for latents",
    )
    view = attribute("view", lambda value: isinstance(value, str), "a view", "native:800")
    scaling = {}
    if codebook_size is None:
        scaling = {
            "latent_shift": attribute("shift_factor", _is_number, "a number", 0.0),
            "latent_scale": attribute("scaling_factor", _is_number, "a number", 1.0),
            "latent_patch": 1,
        }
    if model and os.path.exists(model):
        model = os.path.abspath(model)  # Workers have another working directory.
    return CustomSpec(
        own_class, model, str(version), patch_size, codebook_size, view, scaling, mean_only
    )


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value <= 1 << 32


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
