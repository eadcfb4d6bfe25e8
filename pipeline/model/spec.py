"""What the job needs of an encoder. Nothing here imports torch, so the driver can use it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from pipeline.resources import Resources

if TYPE_CHECKING:
    import numpy as np

NOT_FINITE = -1
"""In place of an id whose features overflowed. It is never stored."""


@dataclass(frozen=True)
class LoadOptions:
    """How an encoder is run. None of this is in the recipe."""

    precision: str = "auto"
    token_budget: int | None = None
    compile: bool | None = None
    digest: str | None = None
    """What the driver found. Weights that differ from it must be refused."""
    fused: bool | None = None


class EncoderSpec(Protocol):
    """An encoder that was located and not loaded. It is pickled, and sent to every worker."""

    @property
    def name(self) -> str:
        """What `--model` would be given. It holds no secret."""

    @property
    def version(self) -> str:
        """Changes when `digest` may have, and is known without reading the weights."""

    @property
    def patch_size(self) -> int:
        """Pixels for each side of a token."""

    @property
    def codebook_size(self) -> int | None:
        """None means that the encoder gives latents."""

    @property
    def default_view(self) -> str:
        """The family's own preprocessing, for a job without `--view`."""

    @property
    def gpu_precision(self) -> str:
        """What the precision `auto` means on a GPU."""

    @property
    def mixes_shapes(self) -> bool:
        """Whether images of different shapes can run as one batch."""

    def describe(self) -> dict[str, Any]:
        """The configuration that decides ids, for the recipe. A key is never renamed.

        It has `patch_size`, and `family` for every encoder but LLaDA2.0-Uni's: glm-image, emu3.5,
        emu3, chameleon, janus, vqmodel, vae or custom. For latents it also has `latent_shift`,
        `latent_scale` and `latent_patch`, which `codec.scale_latents` applies.
        """

    def digest(self) -> str:
        """Checks the weights and hashes them. It is the same wherever a copy of them lies."""

    def flops(self, grid: tuple[int, int]) -> float:
        """For one image of these rows and columns of tokens."""

    def stored_bytes(self, grid: tuple[int, int]) -> int:
        """Of one image's ids or latents, without the file's header."""

    def load(
        self, resources: Resources, options: LoadOptions
    ) -> AbstractContextManager[ImageEncoder]:
        """Leaving the block restores any setting of the process that loading changed."""


@runtime_checkable
class DecodingSpec(Protocol):
    """What an `EncoderSpec` also has if its model can draw images."""

    def load_decoder(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function from one image's stored ids or latents to uint8 [height, width, 3]."""


def id_bytes(grid: tuple[int, int], codebook_size: int) -> int:
    return grid[0] * grid[1] * (2 if codebook_size <= 1 << 16 else 4)


def latent_bytes(grid: tuple[int, int], channels: int, mean_only: bool) -> int:
    return grid[0] * grid[1] * channels * (2 if mean_only else 4)


class ImageEncoder(Protocol):
    """A loaded encoder. Several threads may call it."""

    @property
    def device(self) -> Any:
        """A `torch.device`, or anything else with its `type`."""

    @property
    def token_budget(self) -> int:
        """The most tokens in a batch."""

    @property
    def details(self) -> Mapping[str, Any]:
        """What is in use now, such as `device` and `precision`. Each receipt records it."""

    @property
    def lock(self) -> threading.Lock:
        """Held while the device works. The CLIP stage takes it too."""

    def running(self) -> AbstractContextManager[None]:
        """Surrounds other work on this device, and turns its failures into DeviceError."""

    def encode_pixels(self, images: Sequence[np.ndarray]) -> EncodedBatch:
        """Runs uint8 [height, width, 3] images. The same batch gives the same ids."""


@dataclass(frozen=True)
class Encoded:
    """An `EncodedBatch`."""

    ids: list[np.ndarray]
    widened: int = 0
    splits: int = 0
    seconds: float = 0.0


class EncodedBatch(Protocol):
    @property
    def ids(self) -> Sequence[np.ndarray]:
        """For each image: integers [rows, columns], or latents as they are stored."""

    @property
    def seconds(self) -> float:
        """The device's work, without the wait for it."""

    @property
    def widened(self) -> int:
        """Images that overflowed a half type, and were computed again in float32."""

    @property
    def splits(self) -> int:
        """Times that the batch was halved for lack of memory."""
