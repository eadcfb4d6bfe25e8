"""Results go to standard output; progress and logs go to standard error."""

from __future__ import annotations

import json
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer

from pipeline.wording import one_line

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON on standard output.")]

Lines = Iterator[tuple[str, str]]
"""Each is a label and a value."""

LOG_LINE_SECONDS = 10.0

log = logging.getLogger("pipeline")


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def printable(text: str) -> str:
    """Keys and captions may hold escape sequences, which must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def say_labelled(lines: Lines) -> None:
    """A value's later lines are indented, so that users' text cannot pass for another entry."""
    for label, value in lines:
        say(f"{label:<9} {value}".replace("\n", "\n" + " " * 10))


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        text = self.format(record)
        if record.levelno == logging.WARNING:
            text = one_line(text)
        with suppress(OSError):  # A full log disk or a closed pipe must not end a run.
            print(printable(level + text), file=sys.stderr, flush=True)


def start_logging() -> None:
    log.handlers = [_StderrHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[..., None]]:
    """Yields `update(done, total, note="")`: a live bar on a terminal, else periodic lines."""
    if not sys.stderr.isatty():
        with _periodic_lines(label) as update:
            yield update
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

    columns = SpinnerColumn(), label, BarColumn(20), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=None)

        def move_bar(done: float, total: float | None, note: str = "") -> None:
            bar.update(task, completed=done, total=total, description=note or _counted(done, total))

        yield move_bar


@contextmanager
def _periodic_lines(label: str) -> Iterator[Callable[..., None]]:
    """From a thread, so that lines keep coming while one long step says what it waits for."""
    latest, ended = "", threading.Event()

    def update(done: float, total: float | None, note: str = "") -> None:
        nonlocal latest
        latest = note or _counted(done, total)

    def repeat() -> None:
        while not ended.wait(LOG_LINE_SECONDS):
            if latest:
                log.info("%s: %s", label, latest)

    threading.Thread(target=repeat, name="progress", daemon=True).start()
    try:
        yield update
    finally:
        ended.set()


def _counted(done: float, total: float | None) -> str:
    return f"{done:,.0f}" if total is None else f"{done:,.0f} of {total:,.0f}"
