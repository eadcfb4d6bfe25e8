"""Decodes in a child process, so that a sample that kills its decoder can be named and skipped."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import IO, Any, Self, cast

from pipeline.errors import SampleError
from pipeline.shards.sample import Sample
from pipeline.tokenize.prepared import LeftOut, Prepared
from pipeline.tokenize.preprocess import Earlier, Preprocessor

FRESH_DEATHS = 2
"""A sample is skipped once it has crashed this many processes that had decoded nothing else."""
_PR_SET_PDEATHSIG = 1


class IsolatedPreprocessor:
    """For one caller at a time."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_child()

    def prepare(self, sample: Sample, shard: str, earlier: Earlier | None) -> Prepared | LeftOut:
        known = self._preprocessor.known_images(sample, earlier) if earlier else None
        deaths = 0
        while deaths < FRESH_DEATHS:
            # A child that has decoded other samples may have been damaged by one of those.
            fresh, kills = self._child is None, _out_of_memory_kills()
            child = self._child or self._start_child()
            if (answer := _ask(child, (sample, shard, contextlib.nullcontext, known))) is not None:
                if isinstance(answer, BaseException):
                    raise answer
                return cast(Prepared | LeftOut, answer)
            status = self._end_child()
            if status == -signal.SIGKILL and _out_of_memory_kills() > kills:
                raise MemoryError(f"the system ran out of memory while decoding {sample.key}")
            deaths += fresh
        detail = f"decoding it ended {FRESH_DEATHS} new processes, with {_describe(status)}"
        return LeftOut.skipped(sample.key, SampleError("crashed_worker", detail))

    def _start_child(self) -> subprocess.Popen[bytes]:
        child = self._child = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if _ask(child, self._preprocessor) is None:
            raise RuntimeError(f"a decoding process ended early: {_describe(self._end_child())}")
        return child

    def _end_child(self) -> int:
        child, self._child = self._child, None
        if child is None:
            return 0
        child.kill()
        with contextlib.suppress(OSError), child:
            pass
        return child.wait()


def _ask(child: subprocess.Popen[bytes], question: object) -> Any:
    """None if the child died."""
    try:
        _send(question, cast(IO[bytes], child.stdin))
        return pickle.load(cast(IO[bytes], child.stdout))
    except (OSError, EOFError, pickle.UnpicklingError):
        return None


def _send(value: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _describe(status: int) -> str:
    return f"the signal {signal.strsignal(-status)!r}" if status < 0 else f"exit status {status}"


def _out_of_memory_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0


def _serve() -> None:
    if sys.platform == "linux":  # A decoder that hangs would never see its pipe close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a decoder prints must not land among the answers.
    with contextlib.suppress(EOFError):
        preprocessor = pickle.load(sys.stdin.buffer)
        _send(True, answers)
        while question := pickle.load(sys.stdin.buffer):
            try:
                answer = preprocessor.prepare(*question)
            except Exception as error:
                answer = error
            _send(answer, answers)


if __name__ == "__main__":
    _serve()
