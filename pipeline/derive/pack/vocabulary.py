"""The language model's ids: for text, for the marks around an image, and for its codes."""

from __future__ import annotations

import difflib
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from pipeline.derive.pack.image_template import Mark, Piece, with_sides
from pipeline.derive.pack.tokenizer import ADD_IT, DEFINITION, TokenizerFiles, load_definition
from pipeline.errors import SampleError, ShardError, UsageError
from pipeline.extras import import_extra

CHUNK_CHARACTERS = 100_000
"""The tokenizer takes about 200 bytes for each character, so longer text goes to it in chunks."""
MAX_CHARACTERS = 4_000_000
"""Of text that must lie in one sequence."""
_SEAM_TOKENS = 64
"""A seam between chunks adds far fewer tokens than this."""
_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)
_LIKE_A_TOKEN = re.compile(r"<\|[^<>]{1,40}>|<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]")
_NAMED_CODE = re.compile(r"<\|.*\d\|>")

log = logging.getLogger(__name__)


class Vocabulary:
    def __init__(self, source: TokenizerFiles, chat_markup: str = "") -> None:
        """An added token that occurs in `chat_markup` is special, whatever the file says."""
        self.source, template = source, source.image_template
        is_mark = template.mark_pattern().fullmatch
        codes = set(source.code_ids.tolist())
        by_id = {piece for piece in template.pieces if type(piece) is int}
        definition = json.loads(source.definition)
        # Only special tokens can be kept out of text, and not every file flags the marks so.
        for entry in definition.get("added_tokens", []):
            text, token = entry["content"], entry["id"]
            if (
                is_mark(text)
                or token in codes
                or token in by_id
                or (text.strip() and text in chat_markup)
            ):
                entry["special"] = True
        if "dropout" in definition["model"]:
            definition["model"]["dropout"] = None
        self._with_marks = load_definition(source.name, definition)
        self._plain = load_definition(source.name, definition)
        self._plain.encode_special_tokens = True
        tokens: dict[str, int] = self._plain.get_vocab()
        self._added = self._plain.get_added_tokens_decoder()
        self._marks = {text: token for text, token in tokens.items() if is_mark(text)}
        named = source.named_tokens.values() if chat_markup else ()
        special = {
            **{entry.content: token for token, entry in self._added.items() if entry.special},
            **{text: tokens[text] for text in named if text.strip() and text in tokens},
            **self._marks,
        }
        self.special_tokens = {text: token for text, token in special.items() if token not in codes}
        """By their spelling, without the image codes."""
        model = definition["model"]
        unknown = model.get("unk_id", tokens.get(model.get("unk_token", "")))
        named_codes = self._check_codes(tokens, codes)
        self._not_text = (set(special.values()) | named_codes | by_id) - {unknown}
        self._frame = lru_cache(4096)(self._make_frame)
        for piece in template.pieces:
            if isinstance(piece, Mark) and piece.is_fixed and piece.name not in self._marks:
                raise UsageError(self._lacks(piece.name))

    def _check_codes(self, tokens: Mapping[str, int], codes: set[int]) -> set[int]:
        """Refuses codes that have the ids of text. Returns those that have a token of their own."""
        shared = {text: token for text, token in tokens.items() if token in codes}
        for text, token in shared.items():
            is_own = token in self._added or _NAMED_CODE.fullmatch(text) or text[:6] == "IMGIMG"
            if text in self._marks or not is_own:
                raise UsageError(
                    f"{self.source.name} gives {text!r} the id {token}, which the offset "
                    f"{self.source.code_ids[0]} also gives to an image code. "
                    "Set a higher image_token_offset in its config.json."
                )
        return set(shared.values())

    def _lacks(self, mark: str) -> str:
        template = self.source.template_name
        return (
            f"{DEFINITION} of {self.source.name} has no token {mark}, which the image template "
            f"{template} needs. {ADD_IT} For other marks, pass --image-template."
        )

    def text(self, text: str) -> np.ndarray:
        """A user's text, in which the spelling of a special token stays text."""
        encoding = self._plain.encode(text, add_special_tokens=False)
        ids = encoding.ids
        if not self._not_text.isdisjoint(ids):
            ids = self._respell(text, ids, encoding.offsets)[0]
        return np.array(ids, np.uint32)

    def text_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """As `text`, with each token's first and last character."""
        encoding = self._plain.encode(text, add_special_tokens=False)
        if self._not_text.isdisjoint(encoding.ids):
            return encoding.ids, encoding.offsets
        return self._respell(text, encoding.ids, encoding.offsets)

    def _respell(
        self, text: str, ids: Sequence[int], offsets: Sequence[tuple[int, int]]
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Unigram and word-level models hold special tokens among their ordinary pieces."""
        new_ids, new_offsets = [], []
        for token, (start, end) in zip(ids, offsets, strict=True):
            spelled = self._spell(text[start:end]) if token in self._not_text else [token]
            new_ids += spelled
            new_offsets += [(start, end)] * len(spelled)
        return new_ids, new_offsets

    def _spell(self, text: str) -> list[int]:
        letters = (self._plain.encode(letter, add_special_tokens=False) for letter in text)
        return [token for letter in letters for token in letter.ids if token not in self._not_text]

    def text_in_chunks(self, text: str) -> Iterator[np.ndarray]:
        """The seams lie at the ends of words, where tokenizers split anyway."""
        start = 0
        while start < len(text):
            end = start + CHUNK_CHARACTERS
            if end < len(text) and (word := _LAST_WORD.match(text, end - 1000, end)):
                end = word.end()
            yield self.text(text[start:end])
            start = end

    def refuse_long_text(self, text: str, length: int) -> None:
        """Raises for long text that cannot fit, without the memory that tokenizing it takes."""
        if len(text) > MAX_CHARACTERS:
            raise too_many_characters()
        if len(text) > CHUNK_CHARACTERS:
            count = 0
            for ids in self.text_in_chunks(text):
                if (count := count + len(ids) - _SEAM_TOKENS) > length:
                    detail = f"the sample has over {count:,} tokens, and --length is {length}"
                    raise SampleError("too_long", detail)

    def add_aliases(self, aliases: Mapping[str, int]) -> dict[int, int]:
        """Makes each spelling a single token in `text`. Returns their ids, mapped to the given."""
        added_token = import_extra("tokenizers", "train").AddedToken
        entries = []
        for alias, token in aliases.items():
            like = self._added.get(token)
            strip = {side: getattr(like, side, False) for side in ("lstrip", "rstrip")}
            entries.append(added_token(alias, normalized=False, special=False, **strip))
        self._plain.add_tokens(entries)
        return {self._plain.token_to_id(alias): token for alias, token in aliases.items()}

    def markup(self, text: str) -> np.ndarray:
        """The layout's own text, in which special tokens count."""
        return np.array(self._with_marks.encode(text, add_special_tokens=False).ids, np.uint32)

    def warn_of_near_misses(self, markup: str, where: str) -> None:
        """Such as `<|endoftxt|>`, which would be trained on as a run of ordinary tokens."""
        encoding = self._with_marks.encode(markup, add_special_tokens=False)
        letters = list(markup)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._added or token in self._not_text:
                letters[start:end] = ">" * (end - start)
        for word in dict.fromkeys(_LIKE_A_TOKEN.findall("".join(letters))):
            cutoff = 0 if word.startswith("<|") else 0.6
            if nearest := difflib.get_close_matches(word, self.special_tokens, 1, cutoff):
                log.warning(
                    "%s has %s, which is no token of %s, and is packed as text. The nearest is %s.",
                    *(where, word, self.source.name, nearest[0]),
                )

    def image(self, grid: np.ndarray) -> np.ndarray:
        before, between, after = self._frame(*grid.shape)
        rows = np.hstack([self.source.code_ids[grid], np.tile(between, (len(grid), 1))])
        return np.concatenate([before, rows.ravel()[: rows.size - len(between)], after])

    def _make_frame(self, rows: int, columns: int) -> list[np.ndarray]:
        template = self.source.image_template
        return [
            np.array([n for piece in pieces for n in self._ids(piece, rows, columns)], np.uint32)
            for pieces in (template.before, template.between_rows, template.after)
        ]

    def _ids(self, piece: Piece, rows: int, columns: int) -> list[int]:
        if isinstance(piece, int):
            return [piece]
        if isinstance(piece, str):
            return self.markup(with_sides(piece, rows, columns)).tolist()
        if (name := with_sides(piece.name, rows, columns)) not in self._marks:
            raise ShardError("missing_token", self._lacks(name))
        return [self._marks[name]]


def too_many_characters() -> SampleError:
    return SampleError("too_long", f"the sample has text of over {MAX_CHARACTERS:,} characters")
