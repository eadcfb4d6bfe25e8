"""The options of the commands that make one output from another."""

from __future__ import annotations

from typing import ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from pipeline.errors import UsageError
from pipeline.job.execution import Execution
from pipeline.job.validation import Text, Texts, Words, option

MAX_LENGTH = 2**24

ExportFormat = Literal["llada-pt", "megatron", "energon", "parquet"]


class DeriveOptions(Execution):
    to: Text = option(..., "The folder to write, on disk or S3.", "URL")
    workers: Text | None = option(
        None, "Workers, or MIN:MAX for an autoscaling pool. Default: one for each core.", "N"
    )


class PackOptions(DeriveOptions):
    remedies: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            ("chat_template", "chat_date"),
            "restore the chat template that --text-tokenizer had before",
        ),
        **dict.fromkeys(
            ("image_token_offset", "pad_token_id", "image_marks"),
            "restore the ids and marks that --text-tokenizer had before",
        ),
    }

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
        ...,
        "The language model: a folder or hub id with tokenizer.json and config.json.",
        "MODEL",
        recipe=True,
    )
    chat: str | None = option(
        None,
        "Pack the conversation in this field, such as json.conversations, with a loss mask.",
        "FIELD",
        recipe=True,
        min_length=1,
    )
    interleave: Words = option(
        (),
        "Pack the document in these two lists, such as json.texts,json.images.",
        "TEXTS,IMAGES",
        recipe=True,
    )
    image_template: str | None = option(
        None,
        "How an image is laid out: a preset such as emu3, or a template such as "
        "'<boi>{codes}<eoi>'. Default: the preset of the encoder's family.",
        "TEMPLATE",
        recipe=True,
    )

    @field_validator("interleave")
    @classmethod
    def _check_interleave(cls, fields: tuple[str, ...]) -> tuple[str, ...]:
        if len(fields) not in (0, 2):
            raise UsageError("--interleave takes two fields, as in json.texts,json.images.")
        return fields

    @model_validator(mode="after")
    def _check_one_arrangement(self) -> Self:
        if sum(map(bool, ("layout" in self.model_fields_set, self.chat, self.interleave))) > 1:
            raise UsageError("Pass only one of --layout, --chat and --interleave.")
        return self

    @property
    def has_loss_mask(self) -> bool:
        return bool(self.chat or self.interleave)


class ExportOptions(DeriveOptions):
    format: ExportFormat = option(
        ...,
        "llada-pt: a .pt file for each image of an output of `run`. "
        "megatron: a .bin and an .idx for each shard of an output of `pack`. "
        "energon and parquet: either output, for Megatron-Energon or as Parquet files.",
    )
    view: str | None = option(None, "Export only this view of the images.", "VIEW", recipe=True)
    val_shards: Texts = option(
        (),
        "For energon: a glob of the shards that form the val split. Repeatable.",
        "GLOB",
        recipe=True,
    )

    @model_validator(mode="after")
    def _check_val_shards(self) -> Self:
        if self.val_shards and self.format != "energon":
            raise UsageError("--val-shards is for --format energon. Leave it out.")
        return self
