"""`pipeline.verify`, and what it reports."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from pipeline.derive.location import open_output
from pipeline.errors import UsageError
from pipeline.job.tools import VerifyOptions
from pipeline.tools import ShowProgress
from pipeline.tools.verify.recompute import Agreement
from pipeline.tools.verify.verdict import Verdict, verify_output
from pipeline.wording import some

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerifyResult:
    """The keys of `shardtok verify --json`."""

    checked: int
    pending: int
    damaged: Sequence[str]
    """The shards that have a fault."""
    faults: Sequence[Mapping[str, str]]
    """Each has the `name` of a shard or an index, a `reason` and a `detail`."""
    repaired: bool
    recompute: Mapping[str, Any] | None
    verdict: Verdict = field(repr=False, compare=False)
    """For the command's text. It is private, and not in the JSON."""

    @property
    def exit_status(self) -> int:
        return 1 if self.faults else 0

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "verdict"}


def verify(
    output: str | PathLike[str],
    *,
    recompute: int = 0,
    model: str | PathLike[str] | None = None,
    repair: bool = False,
    storage_options: Mapping[str, Mapping[str, Any]] | None = None,
    on_progress: ShowProgress = lambda done, total, note: None,
) -> VerifyResult:
    """Does what `shardtok verify` does. Damage is in the result, and raises nothing.

    An output that cannot be opened raises ShardtokError.
    """
    options = VerifyOptions(recompute=recompute, model=model, repair=repair)
    verdict = verify_output(*open_output(output, storage_options), options, on_progress)
    agreement = verdict.agreement
    if agreement and agreement.unread:
        causes = some([f"{shard} ({cause})" for shard, cause in agreement.unread.items()], 1)
        log.warning("Samples of these shards could not be tokenized again: %s.", causes)
    if agreement and not agreement.samples and not verdict.faults:
        raise UsageError("--recompute compared nothing. It needs a finished shard and its input.")
    return VerifyResult(
        checked=verdict.checked,
        pending=len(verdict.state.ledger.pending),
        damaged=verdict.damaged,
        faults=[vars(fault) for fault in verdict.faults],
        repaired=options.repair,
        recompute=_figures(agreement) if agreement else None,
        verdict=verdict,
    )


def _figures(agreement: Agreement) -> dict[str, Any]:
    return {
        "samples": agreement.samples,
        "identical_samples": agreement.identical_samples,
        "tokens": agreement.tokens,
        "agreement": agreement.equal_tokens / agreement.tokens if agreement.tokens else None,
    }
