"""What the job needs of an encoder. Nothing here imports torch, so the driver can use it."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from pipeline.resources import Resources

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class LoadOptions:
    """How an encoder is run. None of this is in the recipe."""

    precision: str = "auto"
    token_budget: int | None = None
    compile: bool | None = None
    digest: str | None = None
    """What the driver found. Weights that differ from it must be refused."""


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
    def codebook_size(self) -> int | None: ...

    def describe(self) -> dict[str, Any]:
        """The configuration that decides ids, for the recipe. A key is never renamed."""

    def digest(self) -> str:
        """Checks the weights and hashes them. It is the same wherever a copy of them lies."""

    def flops(self, grid: tuple[int, int]) -> float:
        """For one image of these rows and columns of tokens."""

    def load(
        self, resources: Resources, options: LoadOptions
    ) -> AbstractContextManager[ImageEncoder]:
        """Leaving the block restores any setting of the process that loading changed."""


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


class EncodedBatch(Protocol):
    @property
    def ids(self) -> Sequence[np.ndarray]:
        """Integers [rows, columns] for each image."""

    @property
    def seconds(self) -> float:
        """The device's work, without the wait for it."""

    @property
    def widened(self) -> int:
        """Images that overflowed a half type, and were computed again in float32."""

    @property
    def splits(self) -> int:
        """Times that the batch was halved for lack of memory."""
