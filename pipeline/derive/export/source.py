"""The source of an export that takes tokens and packed sequences alike."""

from __future__ import annotations

from pipeline.derive.source import SourceOutput
from pipeline.errors import UsageError
from pipeline.job.derive import ExportOptions
from pipeline.output.codec import find_view
from pipeline.output.layout import Output
from pipeline.output.manifest import read_manifest


def open_source(
    output: Output, options: ExportOptions, *kinds: str
) -> tuple[SourceOutput, str | None]:
    """With the name of the view to export, or None for all that it has."""
    source = SourceOutput.open(output, read_manifest(output, *kinds).kind, options)
    if source.manifest.kind == "tokens":
        return source, find_view(source.manifest.recipe["views"], options.view, str(output))
    if options.view is not None:
        raise UsageError("A packed output has one view. Pass --view to `shardtok pack`.")
    return source, None
