"""The `shardtok` command. Commands import their work when called, so `--help` is quick."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from pipeline.cli.printing import log, start_logging
from pipeline.errors import ShardtokError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def shardtok() -> None:
    """Turn WebDataset shards of images into LLaDA2.0-Uni tokens."""


for name in "run plan status verify report encode ingest pack export fit demo clip".split():
    if find_spec(f"pipeline.cli.{name}"):
        try:
            module = import_module(f"pipeline.cli.{name}")
        except Exception as error:
            print(f"cannot load {name}: {error!r}", file=sys.stderr)
            continue
        if name == "clip":
            app.add_typer(module.app, name="clip")
        else:
            app.command(name)(getattr(module, name))


def main() -> None:
    start_logging()
    try:
        app(prog_name="shardtok")
    except ShardtokError as error:
        log.error("%s", error)
        sys.exit(error.exit_status)
