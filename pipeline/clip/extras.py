"""Whether the libraries of an optional extra are installed, without importing them."""

from __future__ import annotations

from importlib.util import find_spec

from pipeline.errors import UsageError

MODULES = {"clip": ("open_clip", "transformers"), "openvino": ("openvino", "nncf")}


def require_extra(extra: str) -> None:
    for module in MODULES[extra]:
        if find_spec(module) is None:
            raise UsageError(
                f"this needs {module}, which is not installed. "
                f"Install shardtok with its {extra} extra: pip install '.[{extra}]'"
            )
