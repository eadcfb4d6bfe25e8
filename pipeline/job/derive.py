"""The options of the commands that make one output from another."""

from __future__ import annotations

from typing import Literal

from pipeline.job.execution import Execution
from pipeline.job.validation import Text, option

MAX_LENGTH = 2**24


class DeriveOptions(Execution):
    to: Text = option(..., "The folder to write, on disk or S3.", "URL")
    workers: Text | None = option(
        None, "Workers, or MIN:MAX for an autoscaling pool. Default: one for each core.", "N"
    )


class PackOptions(DeriveOptions):
    length: int = option(
        ..., "Tokens in a sequence, such as 8192.", "N", recipe=True, ge=1, le=MAX_LENGTH
    )
    layout: str = option(
        "{txt}{image}",
        "A sample's parts, in order: '{image}{txt}', or '{source}{json.instruction}{target}'.",
        "TEXT",
        recipe=True,
    )
    view: str | None = option(None, "The view, if the output has several.", "VIEW", recipe=True)
    text_tokenizer: Text = option(
        ..., "A folder or hub id with tokenizer.json and config.json.", "MODEL", recipe=True
    )


class ExportOptions(DeriveOptions):
    format: Literal["llada-pt", "megatron"] = option(
        ...,
        "llada-pt: a .pt file for each image of an output of `run`. "
        "megatron: a .bin and an .idx for each shard of an output of `pack`.",
    )
    view: str | None = option(None, "For llada-pt: only this view.", "VIEW", recipe=True)
