"""Reads PyTorch's exceptions."""

from __future__ import annotations

import torch

_NO_MEMORY = (
    "DefaultCPUAllocator",
    "std::bad_alloc",
    "out of memory",
    "ALLOC_FAILED",  # cuBLAS
    "ALLOCATION_FAILED",  # cuDNN
)
_DEVICE_FAULTS = "CUDA error", "CUDA driver error", "CUDNN_STATUS", "Triton Error [CUDA]"


def is_out_of_memory(error: BaseException) -> bool:
    """Only the GPU's allocator has a type for it; the host's and the libraries' have words."""
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or any(word in str(error) for word in _NO_MEMORY)


def is_device_fault(error: BaseException) -> bool:
    """Tells a failure of CUDA or of its libraries from a mistake in the code that called them."""
    typed = isinstance(error, torch.AcceleratorError)
    return typed or any(word in str(error) for word in _DEVICE_FAULTS)


def cause_of(error: BaseException) -> str:
    """One line, without the pages of advice. The compiler wraps the error that matters."""
    error = getattr(error, "inner_exception", error)
    return str(error).strip().partition("\n")[0] or type(error).__name__
