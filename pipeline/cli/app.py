"""The `shardtok` command. Commands import their work when called, so `--help` is quick."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from pipeline import __version__
from pipeline.cli.printing import log, print_json, say, start_logging
from pipeline.errors import Interrupted, ShardtokError
from pipeline.execution.signals import interruptible

app = typer.Typer(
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
    """Turn WebDataset shards of images into LLaDA2.0-Uni tokens."""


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
            if arguments.get("json"):
                print_json({"error": message, "exit_status": error.exit_status})
            if interrupted:
                # A thread may be deep in the model or in a read, and would hold up the exit.
                sys.stdout.flush()
                os._exit(error.exit_status)
            raise typer.Exit(error.exit_status) from None

    return call


for name in [
    "run",
    "plan",
    "status",
    "verify",
    "report",
    "encode",
    "ingest",
    "pack",
    "export",
    "fit",
    "demo",
    "clip",
]:
    if find_spec(f"pipeline.cli.{name}"):
        try:
            module = import_module(f"pipeline.cli.{name}")
        except Exception as error:
            print(f"cannot load {name}: {error!r}", file=sys.stderr)
            continue
        if name == "clip":
            app.add_typer(module.app, name="clip")
        else:
            app.command(name)(_reporting(getattr(module, name)))


def main() -> None:
    start_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="shardtok")
    except ShardtokError as error:
        log.error("%s", error)
        sys.exit(error.exit_status)
