"""The only way to OpenVINO and NNCF, because both report usage as soon as they are imported."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}


def import_openvino() -> Any:
    return _import_quietly("openvino")


def import_nncf() -> Any:
    return _import_quietly("nncf")


def last_line(error: Exception) -> str:
    """OpenVINO puts the cause last, below the source lines that passed it on."""
    return str(error).strip().rpartition("\n")[2].rstrip(".") or type(error).__name__


def _import_quietly(name: str) -> Any:
    os.environ.update(NO_TELEMETRY)
    return import_module(name)
