"""A CLIP model's own way from texts to ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pipeline.clip.files import linked
from pipeline.clip.quiet import quiet_transformers
from pipeline.errors import UsageError

# Far more than any vocabulary spends on one id. Cleaning and BPE take more than linear time, so a
# caption of megabytes is cut to this before they see it.
CHARACTERS_FOR_AN_ID = 32


@dataclass(frozen=True)
class TextRule:
    """How texts become ids. `options` are those of open_clip's tokenizer classes."""

    kind: Literal["transformers", "open_clip_hf", "open_clip_bpe"]
    length: int
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TextTokenizer:
    """Pads and cuts every text to one length, so that a batch never changes an embedding."""

    rule: TextRule
    files: dict[str, Path]

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        length = self.rule.length
        # The round trip replaces lone surrogates, which JSON allows and tokenizers do not.
        texts = [
            text[: length * CHARACTERS_FOR_AN_ID].encode(errors="replace").decode()
            for text in texts
        ]
        if self.rule.kind != "transformers":
            return self._tokenizer(texts, context_length=length).numpy()
        encoded = self._tokenizer(
            texts, max_length=length, padding="max_length", padding_side="right", truncation=True
        )
        return np.array(encoded["input_ids"], np.int64)

    @property
    def vocabulary_size(self) -> int:
        return self._tokenizer.vocab_size

    def save(self, folder: Path) -> None:
        # CLIP's own vocabulary comes with open_clip.
        if self.rule.kind != "open_clip_bpe":
            self._tokenizer.save_pretrained(folder)

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            with quiet_transformers(), linked(self.files) as folder:
                return self._load(folder)
        except Exception as error:  # Those of tokenizers have no type of their own.
            raise UsageError(
                f"the CLIP model's text tokenizer cannot be loaded: {error}. "
                "Check that its files are whole."
            ) from error

    def _load(self, folder: Path) -> Any:
        if self.rule.kind == "transformers":
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

        from open_clip.tokenizer import HFTokenizer, SimpleTokenizer

        if self.rule.kind == "open_clip_bpe":
            return SimpleTokenizer(**self.rule.options)
        return HFTokenizer(str(folder), **{**self.rule.options, "trust_remote_code": False})


def open_clip_text_rule(model_config: dict[str, Any]) -> TextRule:
    """The rule that open_clip would choose for an architecture."""
    text = open_clip_text_config(model_config)
    if text.get("tokenizer_type"):
        raise UsageError(
            f"open_clip models with a {text['tokenizer_type']} tokenizer are not supported. "
            "Choose a model with CLIP's own or a Hugging Face tokenizer."
        )
    length, options = text.get("context_length", 77), text.get("tokenizer_kwargs") or {}
    if not text.get("hf_tokenizer_name"):
        return TextRule("open_clip_bpe", length, options)
    return TextRule(
        "open_clip_hf", length, {**options, "tokenizer_mode": text.get("tokenizer_mode")}
    )


def open_clip_text_config(model_config: dict[str, Any]) -> dict[str, Any]:
    return model_config.get("text_cfg") or model_config.get("multimodal_cfg") or {}
