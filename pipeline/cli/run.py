"""`shardtok run`."""

from __future__ import annotations

from functools import partial
from typing import Any

from pipeline.cli.options import JobFile, load_job, with_flags
from pipeline.cli.printing import JsonFlag
from pipeline.cli.running import run_and_report
from pipeline.job.options import Job


@with_flags(Job)
def run(job_file: JobFile = None, json: JsonFlag = False, **flags: Any) -> None:
    """Tokenize shards of images. A rerun does only what is new, changed or missing.

    Exit status: 0 done, 1 some shards failed, 2 the job cannot start, 3 another run is writing
    this output.
    """
    from pipeline.execution import tokenizing

    run_and_report("Tokenizing", partial(tokenizing.run, load_job(job_file, flags)), json)
