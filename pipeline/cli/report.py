"""`shardtok report`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from pipeline.cli.options import DecoderFlag, OutputArgument, open_output
from pipeline.cli.printing import JsonFlag, log, print_json, progress_bar, say
from pipeline.cli.saving import saver


def report(
    output: OutputArgument,
    html: Annotated[str, Option(metavar="FILE", help="The page to write: a path or a URL.")],
    reconstruct: Annotated[
        bool, Option(help="Draw reconstructions, if the model has a decoder.")
    ] = True,
    model: DecoderFlag = None,
    json: JsonFlag = False,
) -> None:
    """Write one self-contained page about an output: totals, speed, skips, ids and images.

    It reads a bounded sample, so a large output takes little longer than a small one.
    """
    from pipeline.tools.report.page import make_report

    place, inputs = open_output(output)
    save = saver(place, "--html", html, (".html", ".htm"))
    with progress_bar("report") as progress:
        progress(0, None, "reading a sample of the output, and drawing its images")
        made = make_report(place, inputs, reconstruct, model)
    file = save(made.html)
    for warning in made.warnings:
        log.warning("%s", warning)
    if json:
        print_json({"html": file, "warnings": made.warnings, **made.figures})
    else:
        say(f"Wrote {file}")
