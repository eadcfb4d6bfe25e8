"""The `shardtok` command. Commands import their work when called, so `--help` is quick."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Annotated, Any

import typer

from pipeline import __version__
from pipeline.cli import clip
from pipeline.cli.bench import bench
from pipeline.cli.demo import demo
from pipeline.cli.derive import export, pack
from pipeline.cli.encode import encode
from pipeline.cli.fit import fit
from pipeline.cli.ingest import ingest
from pipeline.cli.plan import plan
from pipeline.cli.printing import log, print_json, say, start_logging
from pipeline.cli.report import report
from pipeline.cli.run import run
from pipeline.cli.select import remove, select
from pipeline.cli.show import show
from pipeline.cli.status import status
from pipeline.cli.usage import Command, Commands
from pipeline.cli.verify import verify
from pipeline.errors import Interrupted, ShardtokError
from pipeline.execution.signals import interruptible

app = typer.Typer(
    cls=Commands,
    context_settings={"help_option_names": ["--help", "-h"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"shardtok {__version__}")
        raise typer.Exit


@app.callback()
def shardtok(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the release.")
    ] = False,
) -> None:
    """Turn a corpus of images into tokens or latents, by default with LLaDA2.0-Uni's tokenizer."""


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Under --json an error is an object too, so that a script always has one to parse."""

    @wraps(command)
    def call(**arguments: Any) -> None:
        try:
            with interruptible(ends_process=True):
                command(**arguments)
        except (ShardtokError, Interrupted) as error:
            interrupted = isinstance(error, Interrupted)
            message = f"interrupted. {error}".strip() if interrupted else str(error)
            log.error("%s", message)
            with suppress(OSError):
                if arguments.get("json"):
                    print_json({"error": message, "exit_status": error.exit_status})
                sys.stdout.flush()
            if interrupted:
                # A thread may be deep in the model or in a read, and would hold up the exit.
                os._exit(error.exit_status)
            raise typer.Exit(error.exit_status) from None

    return call


_COMMANDS: dict[Callable[..., None], str] = {
    run: "Tokenize shards of images.",
    plan: "Say what run would do, and what it would cost.",
    status: "Show an output's totals, failures and live progress.",
    verify: "Check an output for damage.",
    report: "Write a web page about an output.",
    show: "Print one sample or one packed sequence.",
    encode: "Print the token ids of single images.",
    ingest: "Make input shards from images and captions.",
    select: "Make a subset, a split or new captions from an output.",
    remove: "Take listed samples out of an output for good.",
    pack: "Pack an output into sequences of one length.",
    export: "Write an output in another program's format.",
    fit: "Make a tokenizer from a pretrained ViT and a corpus.",
    bench: "Measure the encoder's speed on this machine.",
    demo: "Run the whole job on a dozen photographs.",
}
for command, short_help in _COMMANDS.items():
    app.command(cls=Command, short_help=short_help)(_reporting(command))
for subcommand in clip.app.registered_commands:
    subcommand.cls = Command
    subcommand.callback = subcommand.callback and _reporting(subcommand.callback)
app.add_typer(clip.app, name="clip")


def main() -> None:
    start_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="shardtok")
