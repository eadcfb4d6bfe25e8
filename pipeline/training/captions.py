"""CLIP's caption tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from pipeline.errors import UsageError
from pipeline.extras import import_extra

START, END = 49406, 49407
MARKS_AS_TEXT = {START: "< start_of_text>", END: "< end_of_text>"}


@cache
def _bpe() -> Any:
    return import_extra("open_clip.tokenizer", "train").SimpleTokenizer()


class CaptionTokenizer:
    """CLIP's BPE: a start mark, the caption, an end mark, then zeros up to `length` ids.

    A caption that does not fit is an error. With `truncate` it is cut, and keeps its end mark.
    """

    def __init__(self, length: int = 77, *, truncate: bool = False) -> None:
        if length < 2:
            raise UsageError(f"length must be at least 2, for the two marks, but is {length}.")
        self._length = length
        self._truncate = truncate
        _bpe()  # forked loader workers then share it

    def __call__(self, captions: str | Sequence[str]) -> torch.Tensor:
        """int64 ids: `[length]` for one caption, and `[n, length]` for a list."""
        if isinstance(captions, str):
            return torch.tensor(self._encode(captions))
        rows = [self._encode(caption) for caption in captions]
        return torch.tensor(rows, dtype=torch.int64).reshape(len(rows), self._length)

    def _encode(self, caption: str) -> list[int]:
        ids: list[int] = []
        for token in _bpe().encode(caption):
            # CLIP pools at the first end mark, so a caption must not be able to spell one.
            ids += _bpe().encode(MARKS_AS_TEXT[token]) if token in MARKS_AS_TEXT else [token]
        room = self._length - 2
        if len(ids) > room and not self._truncate:
            raise UsageError(
                f"The caption {caption[:40]!r}... needs {len(ids) + 2} ids, and the limit is "
                f"{self._length}. Use CaptionTokenizer(truncate=True), or a greater length."
            )
        return [START, *ids[:room], END] + [0] * (room - len(ids))
