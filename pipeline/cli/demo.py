"""`shardtok demo`."""

from __future__ import annotations

import shlex
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pipeline.cli.printing import JsonFlag, progress_bar
from pipeline.cli.run import run_task

if TYPE_CHECKING:
    from pipeline.output.summary import Summary
    from pipeline.tools.demo.steps import Demo


def demo(
    to: Annotated[str, Option(metavar="DIR", help="The folder for all that it makes.")] = "demo",
    json: JsonFlag = False,
) -> None:
    """Run the whole job on a dozen photographs, and draw their token maps.

    It writes shards, fits a small tokenizer to them with SigLIP's encoder, and tokenizes them on a
    local Ray. Without the Hugging Face hub the encoder has random weights. Either way the ids are
    not LLaDA2.0-Uni's. A rerun does only what is missing.
    """
    from pipeline.execution.loopback import stay_on_loopback

    stay_on_loopback()
    from pipeline.tokenize.task import tokenize_task
    from pipeline.tools.demo.steps import prepare_demo

    with progress_bar("Fitting") as progress:
        prepared = prepare_demo(to, progress)
    make_task = partial(tokenize_task, prepared.job)
    run_task("Tokenizing", "images", make_task, json, more=partial(_finish, prepared))


def _finish(prepared: Demo, summary: Summary) -> tuple[dict[str, str], list[str]]:
    from pipeline.tools.demo.steps import draw_token_maps
    from pipeline.tools.fit import NOT_LLADA

    if summary.exit_status:
        return {}, []
    draw_token_maps(prepared)
    shards, model, output, picture = map(str, astuple(prepared))
    page = str(prepared.picture.with_name("report.html"))
    run = ["shardtok", "run", "--input", shards, "--output", output, "--model", model]
    lines = [
        "",
        f"Tokens:     {output}",
        f"Token maps: {picture}",
        f"Tokenizer:  {model}. {NOT_LLADA}",
        "",
        f"The job was:  {shlex.join([*run, '--view', *prepared.job.view])}",
        f"Look closer:  {shlex.join(['shardtok', 'report', output, '--html', page])}",
    ]
    return {"input": shards, "model": model, "output": output, "picture": picture}, lines
