"""SIGINT and SIGTERM, as an exception in the main thread."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def restoring_handlers() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def interruptible() -> Iterator[None]:
    """Only the first signal raises, so that a repeated one cannot cut the clean-up short."""
    raised = False

    def interrupt(number: int, _frame: object) -> None:
        nonlocal raised
        if not raised:
            raised = True
            raise Interrupted(number)

    with restoring_handlers():
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, interrupt)
        yield
