"""`--filter MODULE:FUNCTION`: the user's own rule."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.errors import ShardError, UsageError
from pipeline.extras import import_named
from pipeline.filters.candidate import Candidate

_WORD = re.compile(r"[\w-]{1,64}")


@dataclass(frozen=True)
class FunctionFilter:
    """It holds the function's name, which each process imports for itself."""

    name: str
    paths = frozenset[str]()

    def __post_init__(self) -> None:
        if not callable(self._function):
            raise UsageError(f"--filter {self.name} is not a function.")

    @property
    def recipe(self) -> Mapping[str, Any]:
        return {"filter": self.name}

    @property
    def _function(self) -> Callable[[Mapping[str, Any]], Any]:
        return import_named("--filter", self.name)

    def __call__(self, sample: Candidate) -> str | None:
        function = self._function
        try:
            reason = function({**sample.fields, "__key__": sample.key, "__shard__": sample.shard})
        except Exception as error:
            problem = f"raised {type(error).__name__}: {error}"
        else:
            if reason is None or (isinstance(reason, str) and _WORD.fullmatch(reason)):
                return reason
            problem = f"returned {reason!r:.80}, and not None to keep it or one word to filter it"
        raise ShardError("filter_error", f"for the sample {sample.key}, {self.name} {problem}")
