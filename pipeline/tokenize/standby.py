"""An encoder for a worker that expects to reuse every id. It loads only if an image needs it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

from pipeline.model.spec import EncodedBatch, ImageEncoder

if TYPE_CHECKING:
    import numpy as np

TOKEN_BUDGET = 4096


class _Cpu(str):
    type = "cpu"


class StandbyEncoder:
    """An `ImageEncoder` on the CPU. `stack` holds the real one once it is loaded."""

    device = _Cpu("cpu")

    def __init__(
        self,
        load: Callable[[], AbstractContextManager[ImageEncoder]],
        token_budget: int | None,
        stack: ExitStack,
    ) -> None:
        self.token_budget, self.lock = token_budget or TOKEN_BUDGET, threading.Lock()
        self._load, self._stack = load, stack
        self._encoder: ImageEncoder | None = None

    @property
    def details(self) -> Mapping[str, Any]:
        return self._encoder.details if self._encoder else {}

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def encode_pixels(self, images: Sequence[np.ndarray]) -> EncodedBatch:
        with self.lock:
            self._encoder = self._encoder or self._stack.enter_context(self._load())
            return self._encoder.encode_pixels(images)
