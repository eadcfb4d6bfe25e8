"""`shardtok fit`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from typing import Any

from pipeline.cli.options import given, with_flags
from pipeline.cli.printing import JsonFlag, log, print_json, progress_bar, say
from pipeline.job.tools import FitOptions


@with_flags(FitOptions)
def fit(json: JsonFlag = False, **flags: Any) -> None:
    """Make a tokenizer from a pretrained ViT and a corpus.

    The trunk is kept as it is, and a codebook is fitted to its features by spherical k-means. The
    result works as --model everywhere, but its ids are not LLaDA2.0-Uni's.
    """
    options = FitOptions(**given(flags))
    from pipeline.tools.fit import NOT_LLADA
    from pipeline.tools.fit.fitting import fit_tokenizer

    with progress_bar("fit") as progress:
        fitted = fit_tokenizer(**options.model_dump(), progress=progress)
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
