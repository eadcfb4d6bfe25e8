"""The check that open_clip's converters lack: every tensor, at its exact shape, and no other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.errors import UsageError

Shapes = Mapping[str, tuple[int, ...]]

NAMES_SHOWN = 3


def require_shapes(file: Path, found: Shapes, wanted: Shapes, unused: Sequence[str] = ()) -> None:
    faults = {
        "misshapen": [
            f"{name} is {found[name]} and not {shape}"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ],
        "missing": [name for name in wanted if name not in found],
        "unused": [*unused, *(name for name in found if name not in wanted)],
    }
    said = [
        f"{len(names)} {fault} ({', '.join(names[:NAMES_SHOWN])}"
        f"{', ...' if len(names) > NAMES_SHOWN else ''})"
        for fault, names in faults.items()
        if names
    ]
    if said:
        raise UsageError(
            f"the tensors of {file} do not fit this architecture: {'; '.join(said)}. "
            "Choose the architecture that the file was trained with."
        )
