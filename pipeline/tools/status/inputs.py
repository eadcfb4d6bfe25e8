"""Which finished shards have lost their input."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, replace

from pipeline.errors import ShardtokError, StorageError
from pipeline.execution.planning import removed_inputs
from pipeline.output.survey import Survey
from pipeline.storage import Storage, is_local, is_web

LISTING_SECONDS = 4.0


@dataclass(frozen=True)
class GoneInputs:
    shards: list[str]
    unlisted: str | None = None
    """Why the inputs could not be listed just now. `shards` is then what the last run saw."""


def find_gone_inputs(
    survey: Survey, storage: Storage, seconds: float = LISTING_SECONDS
) -> GoneInputs:
    """Never fails or waits long, since an operator's machine often cannot reach the inputs."""
    known = sorted(survey.ledger.input_gone & survey.ledger.done.keys())
    answers = [GoneInputs(known, f"no answer within {seconds:g} s")]

    def look() -> None:
        try:
            answers.append(GoneInputs(_absent(survey, replace(storage, patience=0))))
        except ShardtokError as error:
            answers.append(GoneInputs(known, str(error).rstrip(".")))

    # A daemon, because a hung mount must not keep the command from ending.
    thread = threading.Thread(target=look, name="list inputs", daemon=True)
    thread.start()
    thread.join(seconds)
    return answers[-1]


def _absent(survey: Survey, storage: Storage) -> list[str]:
    root = survey.dataset.input_root
    if is_web(root):
        raise StorageError("a web server need not list its files")
    if is_local(root) and not os.path.isdir(root):
        raise StorageError(f"this machine has no folder {root}")
    shards = {tally.source: shard for shard, tally in survey.ledger.done.items()}
    return sorted(shards[source] for source in removed_inputs(root, shards, storage, strict=True))
