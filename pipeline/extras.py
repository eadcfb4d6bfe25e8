"""Code that may be absent: the libraries of optional extras, and the user's own."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from pipeline.errors import UsageError

_MODULES = {
    "clip": ("open_clip", "transformers"),
    "encoders": ("diffusers", "transformers"),
    "openvino": ("openvino", "nncf"),
}


def require_extra(extra: str, only: str | None = None) -> None:
    """Imports nothing, so the driver can check for its workers."""
    for module in [only] if only else _MODULES[extra]:
        if find_spec(module) is None:
            raise _not_installed(module, extra)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise _not_installed(error.name or module, extra) from error


@cache
def import_named(flag: str, name: str) -> Any:
    """The user's function or class, named as MODULE:NAME."""
    if not all(name.partition(":")):
        raise UsageError(f"{flag} is {name!r}, but should be MODULE:NAME, such as my_code:Mine.")
    try:
        return resolve_name(name)
    except Exception as error:
        raise UsageError(
            f"{flag} {name} cannot be imported: {type(error).__name__}: {error}. Install its "
            "module on every node, or put its folder on PYTHONPATH."
        ) from error


def _not_installed(module: str, extra: str) -> UsageError:
    return UsageError(
        f"this needs {module}, which is not installed. "
        f"Install shardtok with its {extra} extra: pip install '.[{extra}]'"
    )
