"""The libraries that only an optional extra installs."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from pipeline.errors import UsageError

_MODULES = {"clip": ("open_clip", "transformers"), "openvino": ("openvino", "nncf")}


def require_extra(extra: str) -> None:
    """Imports nothing, so the driver can check for its workers."""
    for module in _MODULES[extra]:
        if find_spec(module) is None:
            raise _not_installed(module, extra)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise _not_installed(error.name or module, extra) from error


def _not_installed(module: str, extra: str) -> UsageError:
    return UsageError(
        f"this needs {module}, which is not installed. "
        f"Install shardtok with its {extra} extra: pip install '.[{extra}]'"
    )
