"""Finds the output that a command or a function is given."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from pipeline.job.file import is_job_file, read_job_file
from pipeline.job.options import Job
from pipeline.output.layout import Output
from pipeline.storage import Storage


def open_output(
    argument: str | os.PathLike[str], storage_options: Mapping[Any, Any] | None = None
) -> tuple[Output, Storage]:
    """The output, and the storage of its inputs. A job file gives the options for both."""
    url, sides = os.fspath(argument), dict(storage_options or {})
    if is_job_file(url):
        job = Job(**{"input": "unused", **read_job_file(url)})
        url, sides = job.output, {**job.storage_options, **sides}
    return Output.at(url, sides.get("output")), Storage(sides.get("input"))
