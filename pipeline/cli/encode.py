"""`shardtok encode`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Exit, Option

from pipeline.cli.options import given, with_flags
from pipeline.cli.printing import log, print_json
from pipeline.job.tools import EncodeOptions


@with_flags(EncodeOptions)
def encode(
    images: Annotated[list[str], Argument(metavar="IMAGE", help="Image files or URLs.")],
    json: Annotated[bool, Option("--json", help="Changes nothing: the output is JSON.")] = False,
    **flags: Any,
) -> None:
    """Print the token ids or latents of images, as one line of JSON for each.

    Images are decoded and sized exactly as by run. An unreadable image is named on standard error,
    the others are still encoded, and the exit status is 1 (2 if none could be read).
    """
    from pipeline.tools.encode import Unreadable, encode_files

    failures = 0
    for result in encode_files(images, EncodeOptions(**given(flags))):
        if isinstance(result, Unreadable):
            failures += 1
            log.error("%s: %s", result.image, result.cause)
        else:
            ids = result.ids
            values = {"token_ids": ids.ravel()} if ids.ndim == 2 else {"latents": ids}
            print_json(
                {
                    "image": result.image,
                    "grid_thw": [1, *ids.shape[-2:]],
                    "image_size": result.size,
                    **{key: array.tolist() for key, array in values.items()},
                }
            )
    if failures:
        raise Exit(2 if failures == len(images) else 1)
