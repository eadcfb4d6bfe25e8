"""Keeps a local Ray, and the libraries around it, on this machine and quiet."""

from __future__ import annotations

import os
from pathlib import Path

RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on 127.0.0.1 on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
RAY_RESOURCES = {"TPU": 0}
"""Declaring that there is no TPU stops a look-up of cloud metadata."""


def stay_on_loopback() -> None:
    """For the demo, tests and benchmarks. A user's run keeps its instance role."""
    os.environ.update(
        RAY_ENVIRONMENT,
        AWS_EC2_METADATA_DISABLED="true",
        HF_HUB_DISABLE_TELEMETRY="1",
        NNCF_CI="1",
        OPENVINO_TELEMETRY_OPTOUT="1",
    )


def quiet_home(folder: Path) -> str:
    """A HOME for Ray's own processes.

    Even with usage reports off, the dashboard asks the clouds' metadata addresses where it runs,
    unless it finds this file.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return str(folder)
