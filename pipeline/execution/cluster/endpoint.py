"""The driver's own S3 server, for nodes that name none. For AWS itself, nodes use their roles."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CA_BUNDLE = "AWS_CA_BUNDLE"
_URLS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_WITH_URL = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_DEFAULT_REGION",
    "AWS_REGION",
)


@dataclass(frozen=True)
class Endpoint:
    variables: Mapping[str, str] = field(repr=False)
    certificates: bytes = field(repr=False)
    """The content of the driver's AWS_CA_BUNDLE, whose path may not exist on a node."""

    @classmethod
    def of_driver(cls, storage_options: Mapping[Any, Mapping[str, Any]]) -> Endpoint:
        variables = _own_variables()
        in_job = any(
            "endpoint_url" in {**side, **(side.get("client_kwargs") or {})}
            for side in storage_options.values()
        )
        return cls(variables, _own_certificates() if variables or in_job else b"")

    def adopt(self) -> None:
        """In a worker's process. A node keeps a server of its own, and its own certificates too."""
        if not _own_variables():
            os.environ.update(self.variables)
        same_server = all(os.environ.get(n) == v for n, v in self.variables.items() if n in _URLS)
        if self.certificates and same_server:
            _trust(self.certificates)


def _trust(certificates: bytes) -> None:
    own = _own_certificates()
    if certificates not in own:
        # It is read at each new connection, so it must last as long as the process.
        with tempfile.NamedTemporaryFile(prefix="shardtok-", suffix=".pem", delete=False) as file:
            file.write(b"\n".join(filter(None, (own, certificates))))
        os.environ[CA_BUNDLE] = file.name


def _own_certificates() -> bytes:
    try:
        return Path(os.environ[CA_BUNDLE]).read_bytes()
    except (KeyError, OSError):
        return b""


def _own_variables() -> dict[str, str]:
    if not any(name in os.environ for name in _URLS):
        return {}
    return {name: os.environ[name] for name in _URLS + _WITH_URL if name in os.environ}
