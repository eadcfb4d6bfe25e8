"""SIGINT and SIGTERM, as an exception in the main thread."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.errors import Interrupted


@contextmanager
def interruptible() -> Iterator[None]:
    """Only the first signal raises, so that a repeated one cannot cut the clean-up short."""
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise Interrupted(number)

    numbers = (signal.SIGINT, signal.SIGTERM)
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, interrupt) for number in numbers if in_main}
    try:
        yield
    except BaseException as error:
        # Libraries turn an exception that passes through them into one of their own.
        if received and not isinstance(error, Interrupted):
            raise Interrupted(received[0]) from None
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
