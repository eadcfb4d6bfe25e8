"""`shardtok report`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from pipeline.cli.options import OutputArgument, open_output
from pipeline.cli.printing import JsonFlag, log, print_json, say
from pipeline.errors import StorageError, UsageError
from pipeline.storage import Storage, below, normalize, protocol, redact


def report(
    output: OutputArgument,
    html: Annotated[str, Option(metavar="FILE", help="The page to write: a path or a URL.")],
    json: JsonFlag = False,
) -> None:
    """Write one self-contained page about an output: totals, speed, skips, ids and images.

    It reads a bounded sample, so a large output takes little longer than a small one.
    """
    from pipeline.tools.report.page import make_report

    (place, inputs), file = open_output(output), normalize(html)
    if below(place.url, file) and not file.lower().endswith((".html", ".htm")):
        raise UsageError(f"--html {redact(file)} lies in the output, so it must end in .html.")
    made = make_report(place, inputs)
    try:
        (place.storage if protocol(file) == protocol(place.url) else Storage()).put(file, made.html)
    except StorageError as error:
        raise UsageError(f"bad --html: {error}") from None
    for warning in made.warnings:
        log.warning("%s", warning)
    if json:
        print_json({"html": redact(file), "warnings": made.warnings, **made.figures})
    else:
        say(f"Wrote {redact(file)}")
