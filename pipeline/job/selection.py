"""The options that choose samples, which `run` and `select` share."""

from __future__ import annotations

from pipeline.job.validation import InRecipe, Options, Text, option

BY_HELP = "The field that a list's entries name: key, sha256, txt, or a path such as json.uid."
_RESOLVED = InRecipe(value=lambda options: None)
"""The filter gives the recipe's value, which for a file is a digest and not its path."""


class SelectionOptions(Options):
    where: str | None = option(
        None,
        "Keep the samples for which this holds: 'json.punsafe < 0.1 and width >= 512'.",
        "EXPRESSION",
        recipe=_RESOLVED,
    )
    keep: Text | None = option(
        None,
        "Keep only the samples in this list: text, CSV, Parquet, or DataComp's .npy.",
        "FILE",
        recipe=_RESOLVED,
    )
    omit: Text | None = option(
        None, "Leave out the samples in this list.", "FILE", recipe=_RESOLVED
    )
    by: str | None = option(None, f"{BY_HELP} Default: key.", "FIELD", recipe=_RESOLVED)
