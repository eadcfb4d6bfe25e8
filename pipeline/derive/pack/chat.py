"""A conversation as ids: its turns in the chat template, its images in place, and its loss.

A template returns one string, which does not show who wrote what. So markers go through it: around
each turn's text, in each image's place, and in place of a special token that a turn spells out.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from itertools import groupby
from typing import Any

import numpy as np

from pipeline.derive.pack.chat_template import ChatTemplate
from pipeline.derive.pack.conversation import Turn, read_turns
from pipeline.derive.pack.document import numbered_grids
from pipeline.derive.pack.layout import find_value
from pipeline.derive.pack.sequences import IMAGE, TEXT, IdRun
from pipeline.derive.pack.tokenizer import CHAT_TEMPLATE, TokenizerFiles
from pipeline.derive.pack.vocabulary import Vocabulary
from pipeline.errors import SampleError, UsageError
from pipeline.output.codec import read_array
from pipeline.shards.fields import as_text

MAX_TURNS = 2000
"""With some templates, the conversation is rendered once for each turn."""

# Random, so that no text can hold a marker. Without letters, so that `| upper` keeps it.
_NONCE = f"\ufdd0{secrets.randbelow(10**15):015d}"
_OPEN, _CLOSE, _QUOTED, _ALIAS, _PLACE = "()'=#"
_EDGE = re.compile(f"{_NONCE}([()])(\\d+)\ufdd1")
_GENERATED = 0
"""In place of a turn's number, for a `{% generation %}` block. Turns count from 1."""
_NO_ID = -1
_REASONING = ("reasoning_content", "thinking", "reasoning")


def _marker(kind: str, number: int = 0) -> str:
    return f"{_NONCE}{kind}{number}\ufdd1"


def _enclose(text: str, number: int = _GENERATED) -> str:
    return _marker(_OPEN, number) + text + _marker(_CLOSE, number)


def _without_edges(marked: str) -> str:
    return _EDGE.sub("", marked)


class Chat:
    def __init__(self, path: str, source: TokenizerFiles, length: int, today: date | None) -> None:
        if source.chat_template is None:
            raise UsageError(
                f"{source.name} has no chat template, which --chat needs. Add a {CHAT_TEMPLATE}, "
                "or pass a model that was tuned on conversations."
            )
        self._path, self._length = path, length
        self._template = ChatTemplate(
            source.name, source.chat_template, source.named_tokens, today, _enclose
        )
        self._takes_strings, self._image_token = self._probe_contents(source)
        question, answer, word = (self._plain(role, "") for role in ("user", "assistant", "user"))
        self.markup = self._try([question, answer, word]) or self._try([question]) or " "
        """What the template itself writes in a conversation."""
        self.vocabulary = Vocabulary(source, self.markup)
        self._special = dict(self.vocabulary.special_tokens)
        if self._image_token:
            self._special[self._image_token] = _NO_ID
        self._spellings = sorted(self._special, key=lambda text: (-len(text), text))
        self._numbers = {text: number for number, text in enumerate(self._spellings)}
        self._is_special = re.compile("|".join(map(re.escape, self._spellings)) or "(?!)")
        self._events = re.compile(f"{_NONCE}(.)(\\d+)\ufdd1|{self._is_special.pattern}")
        aliases = {_marker(_ALIAS, n): self._special[text] for text, n in self._numbers.items()}
        self._real_ids = self.vocabulary.add_aliases({**aliases, _marker(_PLACE): _NO_ID})
        # Some templates have a token of their own for the last answer, and end the others as they
        # end a question.
        closings = self._probe_closing("user", "assistant"), self._probe_closing("user")
        self._closing = re.compile("|".join(rf"\s*{re.escape(each)}" for each in closings if each))

    def _try(self, messages: Sequence[Mapping[str, Any]]) -> str:
        with suppress(SampleError):
            return _without_edges(self._template.render(messages))
        return ""

    def _plain(self, role: str, text: str) -> dict[str, Any]:
        parts = [{"type": "text", "text": text}]
        return {"role": role, "content": text if self._takes_strings else parts}

    def _probe_contents(self, source: TokenizerFiles) -> tuple[bool, str | None]:
        """Whether a message may be a string, and the token that is written for an image part."""
        word, token = _marker(_QUOTED), source.named_tokens.get("image_token")
        parts = [{"type": "image"}, {"type": "text", "text": word}]
        with_parts = self._try([{"role": "user", "content": parts}])
        places_images = token and word in with_parts and with_parts.count(token) == 1
        as_string = self._try([{"role": "user", "content": word}])
        return word in as_string or word not in with_parts, token if places_images else None

    def _probe_closing(self, *roles: str) -> str:
        """What ends the last of these turns, up to its first special token."""
        word = _marker(_QUOTED)
        turns = [*(self._plain(role, "?") for role in roles[:-1]), self._plain(roles[-1], word)]
        tail = self._try(turns).partition(word)[2].strip()
        return tail[: token.end()] if (token := self._is_special.search(tail)) else tail

    def spans(self, fields: Mapping[str, bytes]) -> list[IdRun]:
        grids = numbered_grids(fields)
        turns = read_turns(find_value(fields, self._path), len(grids), self._path)
        if len(turns) > MAX_TURNS:
            detail = f"the sample has {len(turns):,} turns, and the limit is {MAX_TURNS:,}"
            raise SampleError("too_long", detail)
        said = "".join(part or "" for turn in turns for part in turn.content)
        self.vocabulary.refuse_long_text(said, self._length)
        ids, loss = self._tokenize(self._render(turns))
        if (written := ids.count(_NO_ID)) != len(grids):
            detail = f"the chat template writes {written} of the sample's {len(grids)} images"
            raise SampleError("chat_template", detail)
        images = [(grid, self.vocabulary.image(read_array(fields, grid))) for grid in grids]
        return list(self._with_images(ids, loss, images))

    def _render(self, turns: Sequence[Turn]) -> str:
        """The conversation, with a pair of markers around each stretch that has a loss."""
        messages = [self._message(turn) for turn in turns]
        text = self._template.render(messages)
        marked = self._template.render([self._message(t, n) for n, t in enumerate(turns, 1)])
        edges, removed = {}, 0
        for edge in _EDGE.finditer(marked):
            edges[edge[1], int(edge[2])] = edge.start() - removed
            removed += len(edge[0])
        for number, turn in enumerate(turns, 1):
            is_blank = not any(part and part.strip() for part in turn.content)
            if not is_blank and not {(_OPEN, number), (_CLOSE, number)} & edges.keys():
                detail = f"the chat template leaves out turn {number}, of the {turn.role}"
                raise SampleError("chat_template", detail)
        if self._template.has_generation_blocks:
            return text
        if _without_edges(marked) != text:  # the template looks at the texts' ends
            edges = {}
        pieces, position = [], 0
        for number, turn in enumerate(turns, 1):
            if turn.role == "assistant":
                # Tool calls and image parts are written outside the markers.
                is_enclosed = not turn.more and not (self._image_token and None in turn.content)
                start, end = self._turn_span(text, messages, number, edges if is_enclosed else {})
                start, end = max(start, position), max(start, end, position)
                pieces += [text[position:start], _enclose(text[start:end])]
                position = end
        return "".join([*pieces, text[position:]])

    def _turn_span(
        self,
        text: str,
        messages: Sequence[Mapping[str, Any]],
        number: int,
        edges: Mapping[tuple[str, int], int],
    ) -> tuple[int, int]:
        """Where a marker is missing, the conversation up to that point shows the place."""
        if (start := edges.get((_OPEN, number))) is None:
            start = self._common_start(text, self._prompt(messages[: number - 1]))
        if (end := edges.get((_CLOSE, number))) is None:
            end = self._common_start(text, self._template.render(messages[:number]))
            if (end := len(text[:end].rstrip())) > start:
                return start, end
            end = start
        closing = self._closing.match(text, end)
        return start, closing.end() if closing else end

    def _prompt(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, up to where the assistant's next turn has its text."""
        if self._template.has_generation_prompt:
            return self._template.render(messages, prompt=True)
        return self._template.render([*messages, self._plain("assistant", _marker(_QUOTED))])

    def _common_start(self, text: str, other: str) -> int:
        """Its length, short of any special token or marker that it would cut."""
        differences = (n for n, (a, b) in enumerate(zip(text, other, strict=False)) if a != b)
        end = next(differences, min(len(text), len(other)))
        cut = (each.start() for each in self._events.finditer(text) if each.end() > end)
        return min(end, next(cut, end))

    def _message(self, turn: Turn, number: int | None = None) -> dict[str, Any]:
        """With a `number`, the markers of that turn enclose its text."""
        more = self._quote(turn.more)
        if reasoning := next((more[key] for key in _REASONING if key in more), None):
            more = {"thinking": reasoning, **more, "reasoning_content": reasoning}
        if not turn.content:
            return {**more, "role": turn.role}
        parts = [part and self._quote(part) for part in turn.content]
        if not (self._image_token and None in parts):
            parts = ["".join(_marker(_PLACE) if part is None else part for part in parts)]
        if number:
            parts = [part and self._enclose_inside(part, number) for part in parts]
        if self._takes_strings and None not in parts:
            return {**more, "role": turn.role, "content": parts[0]}
        typed = [{"type": "image"} if p is None else {"type": "text", "text": p} for p in parts]
        return {**more, "role": turn.role, "content": typed}

    @staticmethod
    def _enclose_inside(text: str, number: int) -> str:
        """Inside the outer white space, which a template may trim."""
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        return text[:start] + _enclose(text[start:end], number) + text[end:] if end else text

    def _quote(self, value: Any) -> Any:
        if isinstance(value, str):
            text = as_text(value, self._path)
            return self._is_special.sub(lambda m: _marker(_QUOTED, self._numbers[m[0]]), text)
        if isinstance(value, Mapping):
            return {self._quote(key): self._quote(each) for key, each in value.items()}
        return [self._quote(each) for each in value] if isinstance(value, list) else value

    def _tokenize(self, rendered: str) -> tuple[list[int], list[bool]]:
        """In one call, so that tokens merge across the edges of turns as they do in training.

        The tokenizer reads every special token as text, so the template's own go by an alias.
        """
        pieces, edges, position, size = [], [], 0, 0
        for event in self._events.finditer(rendered):
            if event[1] is None:
                new = _marker(_ALIAS, self._numbers[event[0]])
            elif event[1] == _QUOTED:
                new = self._spellings[int(event[2])]
            else:
                new = event[0] if event[1] == _PLACE else ""
            pieces += [rendered[position : event.start()], new]
            size, position = size + len(pieces[-2]) + len(new), event.end()
            if event[1] in (_OPEN, _CLOSE):
                edges.append((size, 1 if event[1] == _OPEN else -1))
        text = "".join([*pieces, rendered[position:]])
        self.vocabulary.refuse_long_text(text, self._length)
        ids, offsets = self.vocabulary.text_with_offsets(text)
        ids = [
            self._real_ids[token] if token in self._real_ids and _NONCE in text[a:b] else token
            for token, (a, b) in zip(ids, offsets, strict=True)
        ]
        return ids, _overlaps(offsets, edges)

    def _with_images(
        self, ids: list[int], loss: list[bool], images: Sequence[tuple[str, np.ndarray]]
    ) -> Iterator[IdRun]:
        start = 0
        for grid, image in images:
            place = ids.index(_NO_ID, start)
            # Some templates write the image's first and last mark themselves.
            around = ids[max(start, place - 1) : place + 2]
            framed = around == [image[0], _NO_ID, image[-1]] and self._image_token is not None
            yield from _text_spans(ids[start : place - framed], loss[start : place - framed])
            yield IdRun(image, IMAGE, loss[place], grid)
            start = place + 1 + framed
        yield from _text_spans(ids[start:], loss[start:])


def _overlaps(offsets: Sequence[tuple[int, int]], edges: Sequence[tuple[int, int]]) -> list[bool]:
    """For each token, whether it reaches between an opening (1) and its closing (-1) edge."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    inside, depth, opened = np.zeros(len(starts), bool), 0, 0
    for position, step in edges:
        opened, depth = opened if depth else position, max(0, depth + step)
        if not depth and position > opened:
            inside |= (ends > opened) & (starts < position)
    return inside.tolist()


def _text_spans(ids: Sequence[int], loss: Sequence[bool]) -> Iterator[IdRun]:
    start = 0
    for has_loss, run in groupby(loss):
        end = start + len(list(run))
        yield IdRun(np.array(ids[start:end], np.uint32), TEXT, has_loss)
        start = end
