"""What a packed output's manifest says of the ids in its sequences."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.errors import UsageError
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest

TEXT_MODEL = "text"
"""The text tokenizer's entry in `Manifest.models`. It is outside the recipe."""


@dataclass(frozen=True)
class PackedVocabulary:
    vocab_size: int
    """Every id is below it. Where the text tokenizer is not on record, the image codes end it."""
    image_token_offset: int | None
    """The id of code 0. None if the codes have ids by name, and those are not consecutive."""
    pad_token_id: int
    text_tokenizer: str | None
    """The folder, URL or hub id that `pack` last read. Release 0.1.0 did not record it."""

    @classmethod
    def of(cls, manifest: Manifest) -> PackedVocabulary:
        text = manifest.models.get(TEXT_MODEL, {})
        offset, pad = manifest.recipe.get("image_token_offset"), manifest.recipe["pad_token_id"]
        known = (offset or 0) + (manifest.codebook_size or 0), pad + 1
        return cls(max(int(text.get("vocab_size", 0)), *known), offset, pad, text.get("name"))


def codebook_size_of(manifest: Manifest, output: Output, taker: str) -> int:
    """Refuses an output of latents, for a command or a format that holds only ids."""
    if manifest.codebook_size is None:
        raise UsageError(
            f"{output} holds latents, and {taker} takes only token ids. Read latents with "
            "TokenDataset, or export them with --format energon."
        )
    return manifest.codebook_size
