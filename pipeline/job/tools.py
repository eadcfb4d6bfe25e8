"""The options of the operator's tools."""

from __future__ import annotations

import re
from typing import Literal, Self

from pydantic import field_validator, model_validator

from pipeline.errors import UsageError
from pipeline.job.options import DEFAULT_VIEW, VIEW_HELP, Job, Precision
from pipeline.job.validation import Options, Text, Texts, option, same_as

GPU_PEAK_TFLOPS = {
    "B200": (2250, 75),
    "H200": (989, 67),
    "H100-NVL": (835, 60),
    "H100-PCIe": (756, 51),
    "H100": (989, 67),
    "A100": (312, 19.5),
    "L40S": (362, 91.6),
    "L4": (121, 30.3),
    "A10": (125, 31.2),
    "V100": (125, 15.7),
    "T4": (65, 8.1),
}
"""Published rates of dense matrix multiplication, in a 16-bit type and in float32."""
DEFAULT_GPU = "H100"


class PlanOptions(Options):
    """Besides these, `plan` takes a job."""

    gpu_price: float | None = option(None, "The price of one GPU for an hour.", "PRICE", ge=0)
    gpu: Text | None = option(
        None,
        f"Estimate the rate from this GPU's published peak: {', '.join(GPU_PEAK_TFLOPS)}. "
        f"Default: the rate of the output's finished shards, or else an {DEFAULT_GPU}'s.",
        "NAME",
    )
    tflops: float | None = option(
        None, "Use this rate for one worker, as `shardtok bench` prints it.", "X", gt=0
    )
    tokens_per_second: float | None = option(None, "The same, in tokens a second.", "X", gt=0)

    @field_validator("gpu")
    @classmethod
    def _recognise_gpu(cls, text: str | None) -> str | None:
        """By its words, so that the driver's own name, such as `NVIDIA H100 PCIe`, works too."""
        if text is None:
            return None
        words = set(re.findall(r"[a-z\d]+", text.lower()))
        for name in GPU_PEAK_TFLOPS:
            if words.issuperset(name.lower().split("-")):
                return name
        raise UsageError(
            f"--gpu {text!r} is not one of {', '.join(GPU_PEAK_TFLOPS)}. Run `shardtok bench` on "
            "that GPU, and pass its result as --tflops."
        )

    @model_validator(mode="after")
    def _check_one_rate(self) -> Self:
        if sum(map(bool, (self.gpu, self.tflops, self.tokens_per_second))) > 1:
            raise UsageError("Pass only one of --gpu, --tflops and --tokens-per-second.")
        return self


class VerifyOptions(Options):
    recompute: int = option(0, "Tokenize N random samples again, and compare the ids.", "N", ge=0)
    model: Text | None = option(None, "For --recompute: where the model lies now.", "MODEL")
    repair: bool = option(False, "Mark damaged shards for the next run, and rebuild lost records.")

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.model and not self.recompute:
            raise UsageError("--model is for --recompute N. Pass both, or neither.")
        return self


class EncodeOptions(Options):
    model: str = same_as(Job, "model")
    encoder: str | None = same_as(Job, "encoder")
    latents: Literal["both", "mean"] = same_as(Job, "latents")
    view: str = option(DEFAULT_VIEW, VIEW_HELP, "VIEW")
    precision: Precision = same_as(Job, "precision")
    max_member_mb: float = same_as(Job, "max_member_mb")
    max_megapixels: float = same_as(Job, "max_megapixels")
    aspect_limit: float = same_as(Job, "aspect_limit")
    allow_truncated: bool = same_as(Job, "allow_truncated")


class BenchOptions(Options):
    model: Text | None = option(
        None,
        "A checkpoint of LLaDA2.0-Uni's architecture: a folder, a URL, or a hub id[@revision]. "
        "Default: random weights.",
        "MODEL",
    )
    view: str = option("bucket:512", VIEW_HELP, "VIEW")
    device: str | None = option(
        None, "cpu, cuda or cuda:N. Default: a GPU if there is one.", "NAME"
    )
    precision: Precision = same_as(Job, "precision")
    token_budget: int | None = same_as(Job, "token_budget")
    compile: bool | None = same_as(Job, "compile")
    fused: bool | None = same_as(Job, "fused")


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
