"""The options of the operator's tools."""

from __future__ import annotations

from typing import Self

from pydantic import model_validator

from pipeline.errors import UsageError
from pipeline.job.options import DEFAULT_VIEW, VIEW_HELP, Job, Precision
from pipeline.job.validation import Options, Text, Texts, option, same_as


class PlanOptions(Options):
    """Besides these, `plan` takes a job."""

    gpu_price: float | None = option(None, "Of one GPU for an hour, for the cost.", "PRICE", ge=0)


class VerifyOptions(Options):
    recompute: int = option(0, "Tokenize N random samples again, and compare the ids.", "N", ge=0)
    model: Text | None = option(None, "For --recompute: where the model lies now.", "MODEL")
    repair: bool = option(False, "Mark damaged shards for the next run, and rewrite the indexes.")

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.model and not self.recompute:
            raise UsageError("--model is for --recompute N. Pass both, or neither.")
        return self


class EncodeOptions(Options):
    model: str = same_as(Job, "model")
    view: str = option(DEFAULT_VIEW, VIEW_HELP, "VIEW")
    precision: Precision = same_as(Job, "precision")
    max_member_mb: float = same_as(Job, "max_member_mb")
    max_megapixels: float = same_as(Job, "max_megapixels")
    aspect_limit: float = same_as(Job, "aspect_limit")
    allow_truncated: bool = same_as(Job, "allow_truncated")


class FitOptions(Options):
    trunk: Text = option(
        ...,
        "A SigLIP model, such as google/siglip-base-patch16-224, or a tokenizer's checkpoint: "
        "a folder, a URL, or a hub id[@revision].",
        "MODEL",
    )
    input: Texts = option(..., "The shards to sample, as for run. Repeatable.", "URL", min_length=1)
    codes: int = option(..., "Rows in the codebook.", "N", ge=1)
    to: Text = option(..., "The folder for the checkpoint.", "DIR")
    view: str = option("bucket:256", "How the sampled images are sized.", "VIEW")
    samples: int | None = option(
        None, "Images to fit on. Default: about 32 tokens for a code.", "N", ge=1
    )
    seed: int = option(0, "Decides the sample and the first codes.", "N", ge=0, le=2**32)
    overwrite: bool = option(False, "Replace a checkpoint that is already in --to.")
