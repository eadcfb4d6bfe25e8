"""The language model's ids: for text, for the marks around an image, and for its codes."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.errors import ShardError, StorageError, UsageError
from pipeline.extras import import_extra
from pipeline.storage.folders import open_folder

DEFINITION, CONFIG = "tokenizer.json", "config.json"
IMAGE_START, CODES_START, IMAGE_END = "<|image|>", "<boi>", "<|/image|>"
SIDE = "<|reserved_token_{}|>"
MARK = re.compile(r"<\|/?image\|>|<boi>|<\|reserved_token_\d+\|>")
MAX_ID = 2**31 - 1  # Megatron stores int32

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenizerFiles:
    """What the driver read, so that workers need neither the hub nor the same folder."""

    name: str
    definition: bytes = field(repr=False)  # tokenizer.json
    image_token_offset: int
    pad_token_id: int
    codebook_size: int
    vocab_size: int
    """As config.json states it, or 0."""

    def describe(self) -> dict[str, Any]:
        return {
            "text_tokenizer": hashlib.sha256(self.definition).hexdigest(),
            "image_token_offset": self.image_token_offset,
            "pad_token_id": self.pad_token_id,
        }

    def is_code(self, token: int) -> bool:
        return 0 <= token - self.image_token_offset < self.codebook_size


def read_text_tokenizer(model: str, codebook_size: int) -> TokenizerFiles:
    folder = open_folder(model, [DEFINITION], usual_files=[CONFIG])
    if CONFIG not in folder.files:
        raise UsageError(
            f"{folder.name} has no {CONFIG}. Add one with image_token_offset and pad_token_id."
        )
    try:
        definition, config = folder.read(DEFINITION), folder.read(CONFIG)
    except StorageError as error:
        raise UsageError(f"bad --text-tokenizer: {error}") from None
    return parse_text_tokenizer(folder.name, definition, config, codebook_size)


def parse_text_tokenizer(
    name: str, definition: bytes, config: bytes, codebook_size: int
) -> TokenizerFiles:
    try:
        settings = {**json.loads(config)}
    except (ValueError, TypeError) as error:
        raise UsageError(f"config.json of {name} is not a JSON object: {error}.") from None
    for key in ("image_token_offset", "pad_token_id"):
        if type(settings.get(key)) is not int or not 0 <= settings[key] <= MAX_ID - codebook_size:
            raise UsageError(
                f"config.json of {name} needs an id under {key}, but has {settings.get(key)!r}. "
                "Add it, or pass the language model that reads these image tokens."
            )
    offset, size = settings["image_token_offset"], settings.get("vocab_size")
    if isinstance(size, int) and offset + codebook_size > size:
        log.warning(
            "Image ids reach %d, but vocab_size of %s is %d: enlarge its embeddings to train.",
            *(offset + codebook_size - 1, name, size),
        )
    pad, size = settings["pad_token_id"], size if isinstance(size, int) else 0
    return TokenizerFiles(name, definition, offset, pad, codebook_size, size)


class Vocabulary:
    def __init__(self, source: TokenizerFiles) -> None:
        self._source = source
        self._with_marks, self._plain = _load(source), _load(source)
        self._plain.encode_special_tokens = True
        tokens = self._plain.get_vocab()
        self.size = max(source.vocab_size, max(tokens.values()) + 1)
        self._marks = {text: token for text, token in tokens.items() if MARK.fullmatch(text)}
        added = self._plain.get_added_tokens_decoder()
        special = {token for token, entry in added.items() if entry.special}
        unknown = _unknown_id(json.loads(source.definition)["model"], tokens)
        self._not_text = (special | set(self._marks.values())) - {unknown}
        for mark in (IMAGE_START, CODES_START, IMAGE_END):
            if mark not in self._marks:
                raise UsageError(self._lacks(mark))
        for text, token in tokens.items():
            if source.is_code(token) and (token not in added or text in self._marks):
                raise UsageError(
                    f"{source.name} gives {text!r} the id {token}, which image_token_offset "
                    f"{source.image_token_offset} also gives to an image code. Raise the offset."
                )

    def _lacks(self, mark: str) -> str:
        return (
            f"tokenizer.json of {self._source.name} has no token {mark}. "
            "Add it, or pass the language model that reads these image tokens."
        )

    def text(self, text: str) -> np.ndarray:
        """A user's text, in which the spelling of a special token stays text."""
        text = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        encoding = self._plain.encode(text, add_special_tokens=False)
        if self._not_text.isdisjoint(encoding.ids):
            return np.array(encoding.ids, np.uint32)
        # Unigram and word-level models hold special tokens among their ordinary pieces.
        ids: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            ids += self._spell(text[start:end]) if token in self._not_text else [token]
        return np.array(ids, np.uint32)

    def _spell(self, text: str) -> list[int]:
        letters = (self._plain.encode(letter, add_special_tokens=False) for letter in text)
        return [token for letter in letters for token in letter.ids if token not in self._not_text]

    def markup(self, text: str) -> np.ndarray:
        """The layout's own text, in which special tokens count."""
        return np.array(self._with_marks.encode(text, add_special_tokens=False).ids, np.uint32)

    def image(self, grid: np.ndarray) -> np.ndarray:
        marks = IMAGE_START, SIDE.format(grid.shape[0]), SIDE.format(grid.shape[1]), CODES_START
        for mark in marks:
            if mark not in self._marks:
                raise ShardError("missing_token", self._lacks(mark))
        ids = np.empty(grid.size + len(marks) + 1, np.uint32)
        ids[: len(marks)] = [self._marks[mark] for mark in marks]
        ids[len(marks) : -1] = grid.ravel().astype(np.uint32) + self._source.image_token_offset
        ids[-1] = self._marks[IMAGE_END]
        return ids


def _load(source: TokenizerFiles) -> Any:
    tokenizers = import_extra("tokenizers", "train")
    try:
        definition = json.loads(source.definition)
        # Only special tokens can be kept out of text, and not every file flags the marks so.
        for entry in definition.get("added_tokens", []):
            if MARK.fullmatch(entry["content"]) or source.is_code(entry["id"]):
                entry["special"] = True
        definition |= {"truncation": None, "padding": None}
        if "dropout" in definition["model"]:
            definition["model"]["dropout"] = None
        return tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # tokenizers raises a bare Exception
        raise UsageError(
            f"tokenizer.json of {source.name} cannot be loaded: {error}. Download it again."
        ) from None


def _unknown_id(model: dict[str, Any], tokens: dict[str, int]) -> int | None:
    return model.get("unk_id", tokens.get(model.get("unk_token", "")))
