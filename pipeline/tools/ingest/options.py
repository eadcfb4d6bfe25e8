"""The options of `ingest`."""

from __future__ import annotations

from pydantic import field_validator

from pipeline.errors import UsageError
from pipeline.job.validation import Options, Text, Texts, option


class IngestOptions(Options):
    captions: Texts = option(
        (),
        "A caption file: TSV, CSV, JSON Lines, COCO's JSON or Parquet; or LLaVA's conversations. "
        "Repeatable. Without it, .txt files and metadata.jsonl among the images are used.",
        "FILE",
    )
    shard_size: int = option(1000, "Samples in a shard.", "N", ge=1)
    image_column: Text | None = option(
        None, "The column of image names, or its number from 1.", "NAME"
    )
    caption_column: Text | None = option(
        None, "The column of captions, or its number from 1.", "NAME"
    )
    encoding: Text | None = option(None, "For captions that are not Unicode, as cp1252.", "NAME")
    caption_per_line: bool = option(False, "Each line of a .txt file is a caption of its own.")
    skip_uncaptioned: bool = option(False, "Leave out images that have no caption.")
    max_member_mb: float = option(256, "Leave out larger image files.", "MB", ge=0, le=8000)
    overwrite: bool = option(False, "Replace the shards of an earlier, different ingest.")

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8", "ignore")
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding {encoding} is unknown. Try cp1252 or shift_jis."
            ) from None
        return encoding
