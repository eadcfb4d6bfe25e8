"""`pipeline.pack`, and what it reports."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from os import PathLike
from typing import Any

from pipeline.derive.location import open_output
from pipeline.derive.pack.padding import padding_advice
from pipeline.derive.pack.task import pack_task
from pipeline.derive.result import DeriveResult, padding_share
from pipeline.execution.driver import OnProgress, OnWait, execute
from pipeline.job.derive import PackOptions
from pipeline.output.summary import Summary
from pipeline.wording import counted

log = logging.getLogger(__name__)


class PackResult(DeriveResult):
    sequences: int
    padding_share: float
    padding_with: dict[str, float]
    """Choices that would cut the padding, such as `--length 10240`, and the share with each."""
    unused_images: int
    """Images of packed samples that no part of the layout names."""
    split_documents: int


def pack(
    output: str | PathLike[str],
    *,
    to: str | PathLike[str],
    length: int,
    text_tokenizer: str | PathLike[str],
    layout: str | None = None,
    chat: str | None = None,
    interleave: str | Sequence[str] | None = None,
    image_template: str | None = None,
    view: str | None = None,
    on_progress: OnProgress | None = None,
    on_wait: OnWait = lambda what: None,
    **execution: Any,
) -> PackResult:
    """Does what `shardtok pack` does. `execution` has its other flags, such as `workers=8`.

    Shards that failed are in the result. A job that cannot start raises ShardtokError.
    """
    options = PackOptions(
        to=to,
        length=length,
        text_tokenizer=text_tokenizer,
        layout=layout,
        chat=chat,
        interleave=interleave,
        image_template=image_template,
        view=view,
        **execution,
    )
    source, _ = open_output(output, options.storage_options)
    summary = execute(pack_task(source, options), on_progress, on_wait)
    _warn_of_losses(summary)
    counts, share = summary.counts, padding_share(summary)
    return PackResult(
        summary,
        sequences=counts["sequences"],
        padding_share=share,
        padding_with=padding_advice(counts, share),
        unused_images=counts["unused_images"],
        split_documents=counts["split_documents"],
    )


def _warn_of_losses(summary: Summary) -> None:
    written, skipped = summary.counts["written"], summary.counts["skipped"]
    if skipped > written:
        reason = next(iter(summary.reasons("skipped")))
        remedy = "a larger --length" if reason == "too_long" else "other options"
        log.warning(
            "Most samples were skipped: %s of %s, most often as %s. "
            "`shardtok status --skipped` lists them. To keep them, pack with %s into another --to.",
            *(f"{skipped:,}", f"{skipped + written:,}", reason, remedy),
        )
    if unused := summary.counts["unused_images"]:
        log.warning(
            "The layout leaves %s of the packed samples unused. Name each image in --layout, "
            "or pack whole samples with --chat or --interleave.",
            counted(unused, "image"),
        )
