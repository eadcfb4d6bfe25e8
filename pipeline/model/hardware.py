"""What follows from the machine: the device, the precision and the token budget."""

from __future__ import annotations

import ctypes
import logging
import platform
from pathlib import Path

import torch

from pipeline.errors import UsageError

log = logging.getLogger(__name__)

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

# A CPU multiplies at its full rate by then, so a larger batch would only cost memory.
_CPU_TOKEN_BUDGET = 1024
# A narrow network needs more tokens, until a layer's work outweighs the cost of calling it.
_CPU_ACTIVATIONS = 2**19
_CPU_PIXEL_BUDGET = 256**2
_GPU_BYTES_PER_PIXEL = 16_384
# As x86 and Arm name them in /proc/cpuinfo.
_HALF_INSTRUCTIONS = {
    "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"},
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
}


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f"The device {str(name)!r} is not supported. Use cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise UsageError(
            f"The device {device} is not there: PyTorch {torch.__version__} sees {count} GPUs. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use the device cpu."
        )
    # With its index, because the current device differs from thread to thread.
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def choose_precision(name: str, device: torch.device) -> str:
    if name == "auto":
        return "fp16" if device.type == "cuda" else "fp32"
    if name not in PRECISIONS:
        raise UsageError(f"The precision {name!r} is unknown. Use auto, {', '.join(PRECISIONS)}.")
    if not is_native(name, device):
        log.warning(
            "%s has no %s instructions, so this is several times slower than --precision auto.",
            device_name(device),
            name,
        )
    return name


def is_native(precision: str, device: torch.device) -> bool:
    if precision == "fp32":
        return True
    if device.type == "cuda":
        return precision == "fp16" or torch.cuda.get_device_capability(device) >= (8, 0)
    facts = _cpu_facts()
    flags = facts.get("flags", facts.get("Features", "")).split()
    return not _HALF_INSTRUCTIONS[precision].isdisjoint(flags)


def lossy_settings(device: torch.device) -> set[str]:
    """PyTorch's settings that lower precision. They hold for all threads, so we leave them be."""
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    settings = getattr(torch.backends, backend).matmul
    found = set()
    if settings.fp32_precision in ("tf32", "bf16"):
        found.add(
            f"torch.backends.{backend}.matmul.fp32_precision to {settings.fp32_precision!r} "
            "(as allow_tf32 and set_float32_matmul_precision do)"
        )
    if backend == "cuda" and settings.allow_fp16_accumulation:
        found.add("torch.backends.cuda.matmul.allow_fp16_accumulation")
    return found


def default_token_budget(device: torch.device, hidden_size: int) -> int:
    """Follows from the device's model and never from free memory, so that batches repeat."""
    if device.type == "cpu":
        return max(_CPU_TOKEN_BUDGET, _CPU_ACTIVATIONS // hidden_size)
    # Products are tiled in 128 or 256 rows, so this fills whole waves of multiprocessors.
    return 256 * torch.cuda.get_device_properties(device).multi_processor_count


def default_pixel_budget(device: torch.device) -> int:
    """For convolutional encoders, whose first layers hold several kilobytes for each pixel."""
    if device.type == "cpu":
        return _CPU_PIXEL_BUDGET
    pixels = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_PIXEL
    return max(1, pixels // 512**2) * 512**2


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return _cpu_facts().get("model name") or f"{platform.machine()} CPU"


def release_freed_memory() -> None:
    """glibc keeps the holes that converted weights leave in its heap: a third of the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cpu_facts() -> dict[str, str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
