"""SIGINT and SIGTERM, as an exception in the main thread."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pipeline.errors import Interrupted


@dataclass
class _Watch:
    ends_process: bool
    received: list[int] = field(default_factory=list)

    def interrupt(self, number: int, _frame: object) -> None:
        """Only the first signal raises, so that a repeated one cannot cut the clean-up short."""
        self.received.append(number)
        if len(self.received) == 1:
            raise Interrupted(number)


_watches: list[_Watch] = []


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def process_is_ending() -> bool:
    """After a signal the command line exits at once, so what lives in this process may be left."""
    return any(watch.ends_process and watch.received for watch in _watches)


@contextmanager
def interruptible(ends_process: bool = False) -> Iterator[None]:
    if _watches or not in_main_thread():
        yield
        return
    watch = _Watch(ends_process)
    before = {n: signal.signal(n, watch.interrupt) for n in (signal.SIGINT, signal.SIGTERM)}
    _watches.append(watch)
    try:
        yield
    except BaseException as error:
        # Libraries turn an exception that passes through them into one of their own.
        if watch.received and not isinstance(error, Interrupted):
            raise Interrupted(watch.received[0]) from None
        raise
    finally:
        _watches.clear()
        if not (ends_process and watch.received):
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def raise_if_interrupted() -> None:
    """For a signal whose exception was swallowed, as one raised in a destructor is."""
    if in_main_thread() and _watches and _watches[0].received:
        raise Interrupted(_watches[0].received[0])
