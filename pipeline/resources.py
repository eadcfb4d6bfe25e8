"""The part of a machine that a worker may use. The executor grants it, and an encoder takes it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Literal


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Resources:
    """By default the whole machine."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is a GPU if there is one."""
    cores: int = field(default_factory=usable_cores)
