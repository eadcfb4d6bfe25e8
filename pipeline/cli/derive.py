"""`shardtok pack` and `shardtok export`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import pipeline
from pipeline.cli.options import given, with_flags
from pipeline.cli.printing import JsonFlag
from pipeline.cli.run import print_outcome, showing_progress
from pipeline.job.derive import DeriveOptions, ExportOptions, PackOptions
from pipeline.wording import counted

if TYPE_CHECKING:
    from pipeline.derive.export.api import ExportResult
    from pipeline.derive.pack.api import PackResult

TokensArgument = Annotated[
    str,
    typer.Argument(metavar="TOKENS", help="An output of `run` or `select`, or a job file."),
]
SourceArgument = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="An output of tokens or sequences, or a job file."),
]


@with_flags(PackOptions, without=["gpus_per_worker"])
def pack(tokens: TokensArgument, json: JsonFlag = False, **flags: Any) -> None:
    """Pack tokens into sequences of one length, for the language model.

    A rerun packs only the shards that are new or have changed.
    """
    _check(PackOptions, flags)
    with showing_progress("Packing", "samples") as hooks:
        result = pipeline.pack(tokens, **given(flags), **hooks)
    print_outcome(result.summary, json, result.as_json(), list(_pack_lines(result)))


@with_flags(ExportOptions, without=["gpus_per_worker"])
def export(source: SourceArgument, json: JsonFlag = False, **flags: Any) -> None:
    """Write tokens or packed sequences in the format of another program.

    A rerun exports only the shards that are new or have changed.
    """
    _check(ExportOptions, flags)
    with showing_progress("Exporting", "samples") as hooks:
        result = pipeline.export(source, **given(flags), **hooks)
    print_outcome(result.summary, json, result.as_json(), list(_sequence_lines(result)))


def _check(options: type[DeriveOptions], flags: dict[str, Any]) -> None:
    """A required flag that is missing would otherwise be a TypeError."""
    options(**given(flags))


def _sequence_lines(result: PackResult | ExportResult) -> Iterator[str]:
    if result.sequences is not None:
        yield f"sequences {result.sequences:,}, with {result.padding_share:.2%} padding"


def _pack_lines(result: PackResult) -> Iterator[str]:
    yield from _sequence_lines(result)
    for choice, share in result.padding_with.items():
        yield f"advice    With {choice}, the padding would be {share:.1%}."
    if result.split_documents:
        documents = counted(result.split_documents, "document")
        yield f"split     {documents} longer than --length, over several sequences"
