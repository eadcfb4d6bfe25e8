"""The options of `shardtok run`."""

from __future__ import annotations

from typing import ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from pipeline.errors import UsageError
from pipeline.images.views import View, parse_views
from pipeline.job.execution import Execution
from pipeline.job.selection import SelectionOptions
from pipeline.job.validation import InRecipe, Text, Texts, Words, flag_name, option
from pipeline.model.source import DEFAULT_MODEL

DEFAULT_VIEW = "native:800"
VIEW_HELP = (
    "How images are sized: native, bucket, crop, square, adm or lanczos with :SIDE, area or glm "
    "with :LEAST-MOST, or exact. The ending +flip mirrors the result. Encoders other than "
    "LLaDA2.0-Uni's have defaults of their own."
)

Precision = Literal["auto", "fp32", "fp16", "bf16"]


def _field_names(names: tuple[str, ...]) -> list[str]:
    return sorted({name.lower() for name in names})


def _unless(value: str, *defaults: str) -> str | None:
    return None if value in defaults else value


class Job(SelectionOptions, Execution):
    """What to tokenize, how, and where to. Each argument is an option of `shardtok run`."""

    takes_job_file: ClassVar[bool] = True

    input: Texts = option(
        ...,
        "A folder, a shard, a glob, a brace range, or a .txt list of URLs. Repeatable.",
        "URL",
        min_length=1,
    )
    output: Text = option(..., "The folder for the tokenized shards, on disk or S3.", "URL")
    input_root: Text | None = option(
        None, "The folder below which shards are named. Default: from the first run.", "URL"
    )
    input_format: Literal["auto", "tar", "parquet"] = option(
        "auto",
        "auto reads a folder's tars, or its Parquet files if it has no tars.",
        recipe=InRecipe(value=lambda job: _unless(job.input_format, "auto", "tar")),
    )
    key_column: Text | None = option(
        None, "The Parquet column of the keys. Default: the row's number.", "COLUMN", recipe=True
    )
    caption_column: Text | None = option(
        None,
        "The Parquet column that becomes the field txt. Default: found by its name.",
        "COLUMN",
        recipe=True,
    )
    model: Text = option(
        DEFAULT_MODEL,
        "A folder, a URL, or a hub id[@revision].",
        "MODEL",
        recipe=InRecipe(("weights", "model_config")),
    )
    encoder: Text | None = option(
        None,
        "Your own encoder, in place of the model's. Every node must be able to import it.",
        "MODULE:CLASS",
        recipe=True,
    )
    latents: Literal["both", "mean"] = option(
        "both",
        "For a VAE: store the mean and the standard deviation, or the mean alone.",
        recipe=InRecipe(value=lambda job: None if job.latents == "both" else job.latents),
    )
    view: Texts = option(
        (DEFAULT_VIEW,),
        f"{VIEW_HELP} Repeat NAME=RULE:SIDE for several views.",
        "VIEW",
        recipe=InRecipe(("views",), lambda job: sorted(map(str, job.views))),
        min_length=1,
    )
    images: Words = option(
        (),
        "Tokenize only these image fields or columns, such as left.jpg.",
        "FIELDS",
        recipe=InRecipe(value=lambda job: _field_names(job.images)),
    )
    drop: Words = option(
        (),
        "Leave these fields or columns out of the output.",
        "FIELDS",
        recipe=InRecipe(value=lambda job: _field_names(job.drop)),
    )
    keep_images: bool = option(False, "Copy the images to the output too.", recipe=True)
    keep_text_only: bool = option(False, "Keep samples that have no image.", recipe=True)
    bad_image: Literal["skip", "drop"] = option(
        "skip",
        "For an unreadable image: skip its whole sample, or drop only that image.",
        recipe=InRecipe(value=lambda job: _unless(job.bad_image, "skip")),
    )
    pages: Literal["first", "all"] = option(
        "first",
        "Tokenize the first page of a TIFF, or all its pages, numbered from 0.",
        recipe=InRecipe(value=lambda job: _unless(job.pages, "first")),
    )
    heic_jxl: bool | None = option(
        None,
        "Count HEIC and JPEG XL fields as images. Default: yes, unless the output was begun "
        "without them.",
        recipe=True,
    )
    reuse: Texts = option(
        (), "Take the ids of unchanged images from this other output. Repeatable.", "OUTPUT"
    )
    add_tables: bool = option(
        False, "Give finished shards that lack a sample table one, and keep their ids."
    )
    filter: Text | None = option(
        None,
        "Your own function: it gets a sample's fields, and returns None or a reason to filter it.",
        "MODULE:FUNCTION",
        recipe=True,
    )
    min_side: int | None = option(
        None,
        "Filter out samples with an image whose shorter side is below this.",
        "PIXELS",
        recipe=True,
        ge=1,
    )
    max_aspect: float | None = option(
        None, "Filter out samples with an image more oblong than this.", "RATIO", recipe=True, ge=1
    )
    clip: Text | None = option(
        None, "Score image against caption with this CLIP model.", "MODEL", recipe=True
    )
    min_clip_score: float | None = option(
        None, "Filter out samples that score below this cosine.", "X", recipe=True, ge=-1, le=1
    )
    clip_labels: Words = option(
        (), "Add zero-shot labels out of these: 'a cat,a dog'.", "LABELS", recipe=True
    )
    clip_template: str = option(
        "a photo of {}",
        "The prompt for each label.",
        "TEXT",
        recipe=InRecipe(value=lambda job: job.clip_template if job.clip_labels else None),
    )
    clip_embeddings: bool = option(False, "Add float16 image and text embeddings.", recipe=True)
    max_skipped: float = option(
        0.5, "The share of unreadable samples above which a shard fails.", "SHARE", ge=0, le=1
    )
    allow_truncated: bool = option(
        False, "Keep truncated images, and the whole samples before the cut in a truncated shard."
    )
    max_member_mb: float = option(256, "Skip samples with a larger member.", "MB", gt=0)
    max_megapixels: float = option(180, "Skip samples with a larger image.", "X", gt=0)
    aspect_limit: float = option(200, "Skip samples with a more oblong image.", "RATIO", ge=1)
    precision: Precision = option(
        "auto",
        "The type of matrix inputs. auto is fp32 on a CPU, and on a GPU the encoder's own choice, "
        "which is fp16 for LLaDA2.0-Uni.",
    )
    token_budget: int | None = option(
        None, "Tokens in a batch. Default: from the device model.", "N", ge=1
    )
    decode_threads: int | None = option(
        None, "Decoding threads in a worker. Default: from its cores.", "N", ge=1
    )
    trash_days: float = option(
        14, "How long a replaced or pruned shard is kept, in case its input returns.", "N", ge=0
    )
    compile: bool | None = option(None, "Use torch.compile. Default: on a GPU only.")
    fused: bool | None = option(None, "Use the fused Triton kernels. Default: off.")

    @property
    def views(self) -> tuple[View, ...]:
        return parse_views(self.view)

    @field_validator("view")
    @classmethod
    def _check_views(cls, specs: tuple[str, ...]) -> tuple[str, ...]:
        parse_views(specs)
        return specs

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        asked = {
            "min_clip_score": self.min_clip_score is not None,
            "clip_labels": bool(self.clip_labels),
            "clip_embeddings": self.clip_embeddings,
        }
        for key, is_set in asked.items():
            if is_set and not self.clip:
                raise UsageError(f"{flag_name(key)} needs a model: pass --clip MODEL.")
        if self.by and not (self.keep or self.omit):
            raise UsageError("--by has no effect without --keep or --omit.")
        if "{}" not in self.clip_template:
            raise UsageError("--clip-template needs {} where the label goes.")
        return self
