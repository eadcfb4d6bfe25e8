"""`shardtok fit`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from typing import Annotated

from typer import Option

from pipeline.cli.printing import JsonFlag, log, print_json, progress_bar, say


def fit(
    trunk: Annotated[
        str,
        Option(
            metavar="MODEL",
            help="A SigLIP model, such as google/siglip-base-patch16-224, or a tokenizer's "
            "checkpoint: a folder, a URL, or a hub id[@revision].",
        ),
    ],
    input: Annotated[
        list[str], Option(metavar="URL", help="The shards to sample, as for run. Repeatable.")
    ],
    codes: Annotated[int, Option(metavar="N", min=1, help="Rows in the codebook.")],
    to: Annotated[str, Option(metavar="DIR", help="The folder for the checkpoint.")],
    view: Annotated[
        str, Option("--view", metavar="VIEW", help="How the sampled images are sized.")
    ] = "bucket:256",
    samples: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Images to fit on. Default: about 32 tokens for a code."),
    ] = None,
    seed: Annotated[
        int, Option(metavar="N", min=0, max=2**32, help="Decides the sample and the first codes.")
    ] = 0,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a checkpoint that is already in --to.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Make a tokenizer from a pretrained ViT and a corpus.

    The trunk is kept as it is, and a codebook is fitted to its features by spherical k-means. The
    result works as --model everywhere, but its ids are not LLaDA2.0-Uni's.
    """
    from pipeline.tools.fit import NOT_LLADA
    from pipeline.tools.fit.fitting import fit_tokenizer

    with progress_bar("fit") as progress:
        fitted = fit_tokenizer(
            trunk,
            input,
            codes,
            to,
            view=view,
            samples=samples,
            seed=seed,
            overwrite=overwrite,
            progress=progress,
        )
    if json:
        log.info("Wrote a tokenizer to %s. %s", fitted.model, NOT_LLADA)
        print_json(asdict(fitted))
        return
    say(f"Trunk: {fitted.trunk}")
    say(f"Sample: {fitted.images:,} images, {fitted.tokens:,} tokens")
    say(f"Codes: {fitted.codes_used:,} of {fitted.codes:,} used by the sample")
    say(f"Mean cosine between a token and its code: {fitted.mean_cosine:.3f}")
    say(f"Wrote a tokenizer to {fitted.model}. {NOT_LLADA}")
    say(f"Next: shardtok run --model {shlex.quote(fitted.model)} --input URL --output URL")
