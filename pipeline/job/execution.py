"""The options of the executor, which `run`, `pack` and `export` share."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from pipeline.errors import UsageError
from pipeline.job.validation import Flag, Options, Text, Texts, option


class Execution(Options):
    exclude: Texts = option((), "A glob of shard names to leave out. Repeatable.", "GLOB")
    limit: int | None = option(
        None, "Do at most N shards, spread over the input. The full run keeps them.", "N", ge=1
    )
    prune: bool = option(False, "Take out the shards whose input no longer exists.")
    input_moved: bool = option(False, "The same corpus now lies where the input says.")
    workers: Text | None = option(
        None,
        "Workers, or MIN:MAX for an autoscaling pool. Default: one for each GPU; one without any.",
        "N",
    )
    gpus_per_worker: float | None = option(
        None,
        "1, a fraction to share a GPU, or 0 for CPUs. Default: 1, unless no GPU can be had.",
        "X",
        ge=0,
        le=1,
    )
    cpus_per_worker: float | None = option(
        None, "Cores for a worker. Default: a node's cores, divided among its workers.", "X", gt=0
    )
    retries: int = option(3, "Further attempts for a shard.", "N", ge=0)
    stall_timeout: float = option(
        600, "Abandon an attempt after this long without progress.", "SECONDS", gt=0
    )
    executor: Literal["ray", "inline"] = option(
        "ray", "inline runs the same worker in this process, for debugging and profiling."
    )
    address: str | None = option(
        None,
        "A Ray cluster. Default: RAY_ADDRESS, else a local Ray that ends with the command.",
        "ADDRESS",
    )
    verbose: bool = option(False, "Show Ray's own messages and the workers' output.")
    storage_options: Annotated[
        dict[Literal["input", "output"], dict[str, Any]], Flag(in_file_only=True)
    ] = Field(
        default_factory=dict,
        repr=False,
        exclude=True,
        description="fsspec's options, such as keys and endpoints, under `input` and `output`.",
    )

    @field_validator("workers")
    @classmethod
    def _check_workers(cls, text: str | None) -> str | None:
        if text is not None:
            _pool_size(text)
        return text

    @property
    def pool_size(self) -> tuple[int, int] | None:
        return None if self.workers is None else _pool_size(self.workers)


def _pool_size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"\s*(\d+)\s*(?::\s*(\d+)\s*)?", text):
        least, most = int(match[1]), int(match[2] or match[1])
        if most >= max(least, 1):
            # While there is work, a pool of no workers would wait for ever.
            return max(least, 1), most
    raise UsageError(f"--workers is {text!r}, but should be N or MIN:MAX, such as 8 or 1:8.")
