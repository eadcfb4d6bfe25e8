"""The options of `shardtok select` and `shardtok remove`."""

from __future__ import annotations

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from pipeline.errors import UsageError
from pipeline.job.derive import DeriveOptions
from pipeline.job.selection import BY_HELP, SelectionOptions
from pipeline.job.validation import InRecipe, Options, Text, option


class SelectOptions(SelectionOptions, DeriveOptions):
    remedies: ClassVar[dict[str, str]] = {
        **DeriveOptions.remedies,
        "holdout_by": "give --by as before",
    }

    dedup: str | None = option(
        None,
        "Keep the first of equal samples: by image, by similar image, or by a field such as txt.",
        "WHAT",
        recipe=True,
    )
    join: Text | None = option(
        None,
        "A Parquet, CSV or JSON Lines table. Its column txt replaces captions, and its other "
        "columns go into json.",
        "FILE",
        recipe=InRecipe(value=lambda options: options.join is not None),
    )
    holdout: float | None = option(
        None, "The share of samples to hold out for validation.", "SHARE", recipe=True, gt=0, lt=1
    )
    split: Literal["train", "val"] | None = option(
        None, "With --holdout: the side to write.", recipe=True
    )

    @model_validator(mode="after")
    def _check_holdout(self) -> Self:
        if (self.holdout is None) != (self.split is None):
            raise UsageError("--holdout and --split go together, as in --holdout 0.01 --split val.")
        if self.by and not (self.keep or self.omit or self.join or self.holdout):
            raise UsageError("--by has no effect without --keep, --omit, --join or --holdout.")
        return self


class RemoveOptions(Options):
    list: Text = option(
        ..., "The samples to remove: text, CSV, Parquet, or DataComp's .npy.", "FILE"
    )
    by: str | None = option(None, f"{BY_HELP} Default: key.", "FIELD")
    dry_run: bool = option(False, "Count what would be removed, and change nothing.")
