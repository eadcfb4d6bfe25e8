"""`shardtok encode`."""

from __future__ import annotations

import math
from typing import Annotated

from typer import Argument, Exit, Option

from pipeline.cli.printing import log, print_json
from pipeline.errors import UsageError
from pipeline.job.options import Job

_JOB = {key: field.default for key, field in Job.model_fields.items()}


def encode(
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="Image files or URLs.")],
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="A folder, a URL, or a hub id[@revision].")
    ] = _JOB["model"],
    view: Annotated[
        str,
        Option(
            "--view",
            metavar="VIEW",
            help="How images are sized: native, bucket, crop or square with :SIDE, or exact.",
        ),
    ] = _JOB["view"][0],
    precision: Annotated[
        str, Option(metavar="P", help="auto, fp32, fp16 or bf16: the type of matrix inputs.")
    ] = "auto",
    max_member_mb: Annotated[
        float, Option(metavar="MB", min=0, help="Refuse larger files.")
    ] = _JOB["max_member_mb"],
    max_megapixels: Annotated[
        float, Option(metavar="X", min=0, help="Refuse larger images.")
    ] = _JOB["max_megapixels"],
    aspect_limit: Annotated[
        float, Option(metavar="RATIO", min=1, help="Refuse more oblong images.")
    ] = _JOB["aspect_limit"],
    allow_truncated: Annotated[
        bool, Option("--allow-truncated", help="Encode what there is of a truncated image.")
    ] = False,
    json: Annotated[bool, Option("--json", help="Changes nothing: the output is JSON.")] = False,
) -> None:
    """Print the token ids of images, as one line of JSON for each.

    Images are decoded and sized exactly as by run. An unreadable image is named on standard error,
    the others are still encoded, and the exit status is 1 (2 if none could be read).
    """
    from pipeline.images.decode import ImageLimits
    from pipeline.tools.encode import Unreadable, encode_files

    if not all(map(math.isfinite, (max_member_mb, max_megapixels, aspect_limit))):
        raise UsageError("--max-member-mb, --max-megapixels and --aspect-limit must be finite.")
    limits = ImageLimits(round(max_megapixels * 1e6), aspect_limit, allow_truncated)
    failures = 0
    for result in encode_files(images, model, view, precision, limits, round(max_member_mb * 1e6)):
        if isinstance(result, Unreadable):
            failures += 1
            log.error("%s: %s", result.image, result.cause)
        else:
            print_json(
                {
                    "image": result.image,
                    "grid_thw": [1, *result.ids.shape],
                    "image_size": result.size,
                    "token_ids": result.ids.ravel().tolist(),
                }
            )
    if failures:
        raise Exit(2 if failures == len(images) else 1)
