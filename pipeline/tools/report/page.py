"""Gathers a report's figures, and fills the page with them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from pipeline import __version__, wording
from pipeline.job.validation import flag_name
from pipeline.output.layout import Output
from pipeline.output.manifest import read_manifest
from pipeline.output.state import read_state
from pipeline.output.summary import Summary, summarize
from pipeline.storage import Storage
from pipeline.tools.pictures import load_decoder
from pipeline.tools.report import charts
from pipeline.tools.report.codebook import usage_of
from pipeline.tools.report.gallery import CARDS, DECODED_CARDS, near_miss_gallery, written_gallery
from pipeline.tools.report.sampling import read_beginnings, read_histograms
from pipeline.tools.report.scores import scores_of
from pipeline.tools.report.sequences import sequences_of
from pipeline.tools.report.throughput import throughput

MOST_REASONS = 12
MOST_SHAPES = 7
_OPTIONS = {"clip_score": "min_clip_score", "duplicate": "dedup"}


@dataclass(frozen=True)
class Report:
    html: bytes
    warnings: list[str]
    figures: dict[str, Any]


@dataclass(frozen=True)
class Reason:
    fate: str
    reason: str
    count: int
    example: str


def make_report(
    output: Output, inputs: Storage, reconstruct: bool = True, model: str | None = None
) -> Report:
    state = read_state(output, read_manifest(output))
    manifest, entries = state.manifest, state.ledger.done.values()
    summary = summarize(state)
    histograms, receipts = read_histograms(state)
    has_grids = manifest.kind == "tokens"
    decode, warnings = load_decoder(state, model) if has_grids and reconstruct else (None, [])
    beginnings = read_beginnings(state, DECODED_CARDS if decode else CARDS) if has_grids else []
    usage = usage_of(np.sum([each.counts for each in beginnings], axis=0))
    sequences = sequences_of(state) if manifest.kind == "packed" else None

    if usage and usage.is_collapsed:
        warnings.append(
            f"The codebook looks collapsed: the perplexity is {usage.perplexity:,.1f}, with "
            f"{usage.codes:,} codes. Look for blank images in the gallery, and check the ids with "
            "shardtok verify --recompute 100."
        )
    if damaged := [beginning.shard for beginning in beginnings if beginning.is_damaged]:
        warnings.append(f"Damaged: {wording.some(damaged)}. Run shardtok verify.")

    html = _template().render(
        output=str(output),
        manifest=manifest,
        version=__version__,
        now=time.time(),
        warnings=warnings,
        settings=summary.settings,
        shards=summary.shards,
        size=sum(entry.output_size for entry in entries),
        counts=summary.counts,
        seconds=Counter(summary.seconds),
        throughput=throughput(entries),
        reasons=_reasons(summary, manifest.recipe),
        receipts=receipts,
        shapes=histograms["grids"],
        most_shapes=MOST_SHAPES,
        scores=scores_of(histograms["clip_scores"], manifest.recipe.get("min_clip_score")),
        usage=usage,
        beginnings=beginnings,
        gallery=written_gallery(state, beginnings, inputs, decode),
        near_misses=near_miss_gallery(state, inputs),
        sequences=sequences,
    )
    figures = usage and {key: getattr(usage, key) for key in ("tokens", "used", "perplexity")}
    # A key from a tar need not be valid Unicode.
    return Report(html.encode(errors="replace"), warnings, {"codebook": figures})


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        compact=charts.compact,
        percent=charts.percent,
        number="{:,.0f}".format,
        counted=wording.counted,
        duration=wording.duration,
        rounded=wording.rounded,
        size=wording.size,
        date=lambda moment: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(moment)),
    )
    return environment.get_template("page.html.jinja")


def _reasons(summary: Summary, recipe: Mapping[str, Any]) -> list[Reason]:
    examples = {f["reason"]: f"{f['shard']}: {f['detail']}" for f in reversed(summary.failed)}
    failures = Counter(failure["reason"] for failure in summary.failed).most_common(MOST_REASONS)
    reasons = [Reason("failed", reason, count, examples[reason]) for reason, count in failures]
    for reason, count in summary.reasons("skipped").items():
        row = summary.skip_examples.get(reason)
        example = f"{row['shard']}, sample {row['key']}: {row['detail']}" if row else ""
        reasons.append(Reason("skipped", reason, count, example))
    for reason, count in summary.reasons("filtered").items():
        reasons.append(Reason("filtered", reason, count, _rule_behind(reason, recipe)))
    if count := summary.counts["removed"]:
        reasons.append(Reason("removed", "", count, "Taken out by shardtok remove."))
    return reasons


def _rule_behind(reason: str, recipe: Mapping[str, Any]) -> str:
    """A list is in the recipe as its digest. A word that no option has is the user's own."""
    option = _OPTIONS.get(reason, reason)
    if option in ("keep", "omit"):
        return flag_name(option)
    option = option if option in recipe else "filter"
    return f"{flag_name(option)} {recipe[option]}" if option in recipe else ""
