"""The .ll files beside this one, compiled for this CPU on first use.

llvmlite ships as wheels and takes about 0.1 s for that, so a node needs no C compiler and no cache.
"""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import resources

log = logging.getLogger(__name__)

_compiling = threading.Lock()


@dataclass(frozen=True)
class Kernels:
    """They take addresses and numbers as integers, and run without the GIL."""

    cpu: str
    resize_rows: Callable[..., None]
    sum_cells: Callable[..., None]
    engine: object  # owns the machine code


def kernels() -> Kernels | None:
    """None, after one warning, where they cannot be compiled."""
    with _compiling:
        return _compile_or_warn()


@cache
def _compile_or_warn() -> Kernels | None:
    try:
        return _compile()
    except (ImportError, OSError, RuntimeError) as error:
        log.warning(
            "The fast resize is not available (%s). Pillow gives the same pixels, but needs about "
            "twice the cores. Install llvmlite 0.45 or later on every node.",
            error,
        )
        return None


def _compile() -> Kernels:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    cpu, features = llvm.get_host_cpu_name(), ""
    with suppress(RuntimeError):  # Where LLVM cannot list them, the CPU's name implies them.
        features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=3)
    folder = resources.files(__package__)
    source = "".join((folder / name).read_text() for name in ("resize.ll", "phash.ll"))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()

    def function(name: str, arguments: int) -> Callable[..., None]:
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)
        return signature(engine.get_function_address(name))

    return Kernels(cpu, function("resize_rows", 15), function("sum_cells", 8), engine)
