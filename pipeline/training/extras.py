"""Imports what only the `train` extra installs."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from pipeline.errors import UsageError


def import_extra(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"This needs {error.name}, which is not installed. Run: pip install 'shardtok[train]'"
        ) from error
