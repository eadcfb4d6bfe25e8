"""The only way to OpenVINO and NNCF, because both report usage as soon as they are imported."""

from __future__ import annotations

import functools
import os
import threading
from importlib import import_module
from typing import Any

NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}
_making_core = threading.Lock()


def import_openvino() -> Any:
    return _import_quietly("openvino")


def shared_core() -> Any:
    """The one `openvino.Core` of this process.

    Each core installs a signal stack, and restores the one before it when it is freed. If two are
    freed in the order of their making, a freed stack is restored, and the next signal is a crash.
    """
    with _making_core:
        return _core()


def import_nncf() -> Any:
    return _import_quietly("nncf")


def last_line(error: Exception) -> str:
    """OpenVINO puts the cause last, below the source lines that passed it on."""
    return str(error).strip().rpartition("\n")[2].rstrip(".") or type(error).__name__


@functools.cache
def _core() -> Any:
    return import_openvino().Core()


def _import_quietly(name: str) -> Any:
    os.environ.update(NO_TELEMETRY)
    return import_module(name)
