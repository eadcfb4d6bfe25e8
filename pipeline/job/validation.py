"""What all groups of options share: strict keys, forgiving spellings, and errors in plain words."""

from __future__ import annotations

import copy
import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pipeline.errors import UsageError
from pipeline.storage import redact


@dataclass(frozen=True)
class Flag:
    """How an option looks on the command line."""

    metavar: str | None = None
    in_file_only: bool = False


@dataclass(frozen=True)
class InRecipe:
    """Marks an option that decides what an output holds, and so cannot change halfway."""

    keys: tuple[str, ...] = ()
    """Its keys in the recipe, unless that is just its own name."""
    value: Callable[[Any], Any] | None = None
    """Makes the stored value from the group of options, unless it is stored as given."""


def option(
    default: Any,
    help: str,
    metavar: str | None = None,
    *,
    recipe: InRecipe | bool = False,
    **limits: Any,
) -> Any:
    field = Field(default, description=help, **limits)
    field.metadata.append(Flag(metavar))
    if recipe:
        field.metadata.append(InRecipe() if recipe is True else recipe)
    return field


def same_as(options: type[Options], key: str) -> Any:
    """Another command's option, with its default, help and bounds."""
    return copy.deepcopy(options.model_fields[key])


def _text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if type(value) is int else value


def _texts(value: Any) -> Any:
    return [_text(each) for each in (value if isinstance(value, list | tuple) else [value])]


def _words(value: Any) -> Any:
    texts = _texts(value)
    if not all(isinstance(text, str) for text in texts):
        return texts
    return [word.strip() for text in texts for word in text.split(",") if word.strip()]


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_texts)]
"""A list, or its only item."""
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
"""The same, also split at commas."""


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )
    takes_job_file: ClassVar[bool] = False
    remedies: ClassVar[dict[str, str]] = {}
    """For the recipe's keys that no flag sets: how to get the stored value again."""

    def __init__(self, /, **values: Any) -> None:
        known = type(self).model_fields
        for key in values.keys() - known.keys():
            nearest = difflib.get_close_matches(key.lower(), known, 1, cutoff=0)[0]
            raise UsageError(f"unknown option {key!r}. Did you mean {nearest!r}?")
        try:
            super().__init__(**{key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            problems = (_explain(problem, self.takes_job_file) for problem in error.errors())
            raise UsageError(redact(" ".join(problems))) from None


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def _explain(problem: Any, takes_job_file: bool) -> str:
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UsageError):
        return str(cause)
    key = str(problem["loc"][0])
    if problem["type"] == "missing":
        where = f", as a flag or as `{key}` in the job file" if takes_job_file else ""
        return f"{flag_name(key)} is required{where}."
    rule = problem["msg"].removeprefix("Input ")
    if key == "storage_options":
        return "storage_options takes `input` and `output`, each a mapping of fsspec's options."
    given = redact(repr(problem["input"]))
    given = given if len(given) <= 200 else given[:200] + "…"
    return f"{flag_name(key)} is {given}, but {rule[:1].lower()}{rule[1:]}."
