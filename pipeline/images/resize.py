"""Pillow's resize with the horizontal pass first, bit for bit, at vector speed.

Ids depend on the order of the passes, and Pillow changes it by version and by the image's shape.

The arithmetic is in resize.ll, which llvmlite compiles for this CPU on first use, in about 0.1 s.
So a node needs no C compiler and no cache. Numba would cost each process seconds.
"""

from __future__ import annotations

import ctypes
import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import resources

import numpy as np
from PIL import Image

from pipeline.images.arrays import Size, pixels_of

log = logging.getLogger(__name__)

Box = tuple[int, int, int, int]
"""Left, top, width and height."""

BICUBIC, BOX = Image.Resampling.BICUBIC, Image.Resampling.BOX
VECTOR_BYTES = 64

_compiling = threading.Lock()


def resize(image: Image.Image, size: Size, crop: Box, halvings: int = 0) -> np.ndarray:
    """A part of an RGB image scaled to `size` with the bicubic filter, as uint8 [height, width, 3].

    Before that, the box filter halves the image `halvings` times.
    """
    left, top, width, height = crop
    if not (0 <= left < left + width <= size[0] and 0 <= top < top + height <= size[1]):
        raise ValueError(f"the crop {crop} does not lie within {size}")
    if min(image.size) >> halvings < 1:
        raise ValueError(f"an image of {image.size} has no pixels after {halvings} halvings")
    if not (kernel := _kernel()):
        return _resize_with_pillow(image, size, crop, halvings)
    pixels = pixels_of(image)
    for _ in range(halvings):
        half = pixels.shape[1] // 2, pixels.shape[0] // 2
        pixels = kernel.resize(pixels, half, (0, 0, *half), is_box=True)
    if pixels.shape[1::-1] == size and pixels.strides[1] == 3:
        return pixels[top : top + height, left : left + width].copy()
    return kernel.resize(pixels, size, crop, is_box=False).copy()


def resize_in_use() -> str:
    """`vector (CPU)`, with LLVM's name for the CPU, or `pillow`, which is slower."""
    return f"vector ({kernel.cpu})" if (kernel := _kernel()) else "pillow"


@dataclass(frozen=True)
class _Kernel:
    cpu: str
    resize_rows: Callable[..., None]
    engine: object  # owns the machine code

    def resize(self, pixels: np.ndarray, size: Size, crop: Box, *, is_box: bool) -> np.ndarray:
        left, top, width, height = crop
        # The vertical pass reads no rows but these.
        scale = len(pixels) / size[1]
        reach = 2 * max(1, scale) + 1
        start = max(0, math.floor(top * scale - reach))
        rows = slice(start, math.ceil((top + height) * scale + reach))
        turned = self._pass(pixels, rows, size[0], left, width, is_box)
        return self._pass(turned, slice(0, width), size[1], top, height, is_box)

    def _pass(
        self, pixels: np.ndarray, rows: slice, scaled: int, first: int, count: int, is_box: bool
    ) -> np.ndarray:
        """[count, height, 3]: each row scaled, cropped and made a column. Only `rows` are set."""
        height, width, _ = pixels.shape
        source, line = pixels[rows], 3 * height + VECTOR_BYTES
        target = np.empty(count * line, np.uint8)
        most_taps = math.ceil(4 * max(1, width / scaled)) + 2
        tile = np.empty((width + 1) * VECTOR_BYTES, np.uint8)
        windows, weights = np.empty((count, 2), np.int64), np.empty((count, most_taps), np.int64)
        self.resize_rows(
            *(source.ctypes.data, *source.shape[:2], *source.strides[:2]),
            *(target.ctypes.data + 3 * rows.start, line),
            # At the same size both filters copy, and the box does so in one tap.
            *(scaled, first, count, is_box or scaled == width),
            -(-tile.ctypes.data // VECTOR_BYTES) * VECTOR_BYTES,  # a column to a cache line
            *(windows.ctypes.data, weights.ctypes.data, most_taps),
        )
        return np.ndarray((count, height, 3), np.uint8, target, strides=(line, 3, 1))


def _kernel() -> _Kernel | None:
    with _compiling:
        return _compile_or_warn()


@cache
def _compile_or_warn() -> _Kernel | None:
    try:
        return _compile()
    except (ImportError, OSError, RuntimeError) as error:
        log.warning(
            "The fast resize is not available (%s). Pillow gives the same pixels, but needs about "
            "twice the cores. It needs llvmlite 0.45 or later on every node.",
            error,
        )
        return None


def _compile() -> _Kernel:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=3)
    source = resources.files(__package__).joinpath("resize.ll").read_text()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    # Addresses are integers too. ctypes releases the GIL for the call.
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 15)
    return _Kernel(cpu, signature(engine.get_function_address("resize_rows")), engine)


def _resize_with_pillow(image: Image.Image, size: Size, crop: Box, halvings: int) -> np.ndarray:
    def in_two_passes(image: Image.Image, size: Size, filter: Image.Resampling) -> Image.Image:
        return image.resize((size[0], image.height), filter).resize(size, filter)

    for _ in range(halvings):
        image = in_two_passes(image, (image.width // 2, image.height // 2), BOX)
    left, top, width, height = crop
    scaled = np.asarray(in_two_passes(image, size, BICUBIC))
    return scaled[top : top + height, left : left + width].copy()
