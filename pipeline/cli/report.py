"""`shardtok report`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from pipeline.cli.options import OutputArgument, open_output
from pipeline.cli.printing import JsonFlag, log, print_json, say
from pipeline.cli.saving import saver


def report(
    output: OutputArgument,
    html: Annotated[str, Option(metavar="FILE", help="The page to write: a path or a URL.")],
    json: JsonFlag = False,
) -> None:
    """Write one self-contained page about an output: totals, speed, skips, ids and images.

    It reads a bounded sample, so a large output takes little longer than a small one.
    """
    from pipeline.tools.report.page import make_report

    place, inputs = open_output(output)
    save = saver(place, "--html", html, (".html", ".htm"))
    made = make_report(place, inputs)
    file = save(made.html)
    for warning in made.warnings:
        log.warning("%s", warning)
    if json:
        print_json({"html": file, "warnings": made.warnings, **made.figures})
    else:
        say(f"Wrote {file}")
