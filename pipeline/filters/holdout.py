"""`--holdout`: a validation split that a hash decides, so that a top-up moves no sample."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.filters.candidate import Candidate


@dataclass(frozen=True)
class Holdout:
    share: float
    split: str
    by: str

    @property
    def recipe(self) -> Mapping[str, Any]:
        return {"holdout": self.share, "split": self.split, "holdout_by": self.by}

    @property
    def paths(self) -> frozenset[str]:
        return frozenset({self.by})

    def __call__(self, sample: Candidate) -> str | None:
        texts = sorted(sample.texts(self.by)) or sample.names("key")[:1]
        checksum = hashlib.sha256("\n".join(texts).encode(errors="surrogatepass")).digest()
        is_held_out = int.from_bytes(checksum[:8]) < self.share * 2**64
        return None if is_held_out == (self.split == "val") else "holdout"
