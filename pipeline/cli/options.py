"""Turns a group of options into flags, so that each option is declared once."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from pipeline.cli.usage import QUOTE_PATTERNS
from pipeline.derive.location import open_output as open_output
from pipeline.errors import UsageError
from pipeline.job.file import read_job_file
from pipeline.job.options import Job
from pipeline.job.validation import Flag, Options, flag_name
from pipeline.shards.formats import format_of
from pipeline.storage import redact

JobFile = Annotated[
    str | None,
    typer.Argument(metavar="JOB.yaml", help="A file of options. Flags override it."),
]
OutputArgument = Annotated[
    str, typer.Argument(metavar="OUTPUT", help="An output folder, or the job file that names it.")
]
DecoderFlag = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="MODEL", help="For reconstructions: the model, if it has moved."
    ),
]

Command = Callable[..., None]


def with_flags(
    *groups: type[Options], without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Gives a command's `**flags` a flag for each option. A flag that is not given is None."""

    def decorate(command: Command) -> Command:
        own = inspect.signature(command, eval_str=True).parameters.values()
        positional = [p for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
        # A subclass's options come first, as those are the ones that everyone needs.
        fields = {
            key: group.model_fields[key]
            for group in groups
            for kind in group.__mro__
            for key in inspect.get_annotations(kind)
            if key in group.model_fields and key not in without
        }
        flags = [_parameter(key, field) for key, field in fields.items()]
        parameters = positional + [flag for flag in flags if flag]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


def _parameter(key: str, field: FieldInfo) -> inspect.Parameter | None:
    flag = next(each for each in field.metadata if isinstance(each, Flag))
    if flag.in_file_only:
        return None
    name, metavar, kind = flag_name(key), flag.metavar, _core_type(field.annotation)
    help = field.description or ""
    if kind is bool:
        name, parsed = f"{name}/--no-{name[2:]}", bool
    else:
        # Values stay text, so that flags and job files are checked by the same code.
        parsed = list[str] if get_origin(kind) is tuple else str  # type: ignore[assignment]
        if get_origin(kind) is Literal:
            metavar = "|".join(get_args(kind))
        if not field.is_required() and field.default not in (None, ()):
            default = field.default[0] if isinstance(field.default, tuple) else field.default
            help += f" Default: {default}."
    if field.is_required():
        help += " Required."
    option = typer.Option(name, help=help, metavar=metavar, show_default=False)
    annotation = Annotated[parsed | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _core_type(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType, Annotated):
        return _core_type(next(each for each in get_args(annotation) if each is not NoneType))
    return annotation


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value not in (None, [], ())}


def load_job(job_file: str | None, flags: dict[str, Any]) -> Job:
    return Job(**job_values(job_file, flags))


def job_values(job_file: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    if job_file and (format_of(redact(job_file)) or os.path.isdir(job_file)):
        raise UsageError(
            f"{redact(job_file)} is not a job file. Give inputs with --input. {QUOTE_PATTERNS}"
        )
    return {**(read_job_file(job_file) if job_file else {}), **given(flags)}
