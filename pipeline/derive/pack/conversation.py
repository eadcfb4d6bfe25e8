"""Reads a conversation's turns from the JSON of LLaVA, of FineVision, or of OpenAI's messages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from pipeline.derive.pack.document import image_mismatch
from pipeline.errors import SampleError
from pipeline.shards.fields import as_text, read_json

IMAGE_PLACE = "<image>"
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
}
_IMAGE_TYPES = ("image", "image_url", "input_image")
_TEXT_TYPES = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Turn:
    role: str
    content: Sequence[str | None]
    """Texts, and None at each image's place."""
    more: Mapping[str, Any] = field(default_factory=dict)
    """A message's other keys, such as `tool_calls`, for the chat template."""


class _Malformed(ValueError):
    """The message continues a sentence that starts with the field's name."""


def read_turns(value: Any, images: int, path: str) -> list[Turn]:
    """Raises SampleError unless the turns have a place for each of the sample's images."""
    try:
        turns = _turns(_records(value), images)
    except _Malformed as error:
        raise SampleError("bad_conversation", f"{path} {error}", path) from None
    if (places := _places(turns)) != images:
        raise image_mismatch(places, images, path)
    return [replace(turn, content=list(_joined(turn.content, path))) for turn in turns]


def _records(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):
        with suppress(ValueError):
            value = read_json(value.encode())
    if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
        # A `Sequence` of Hugging Face datasets stores a list of objects as an object of lists.
        with suppress(ValueError):
            value = [
                dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)
            ]
    if not isinstance(value, list) or not value or not all(isinstance(r, dict) for r in value):
        raise _Malformed("is no list of turns")
    return value


def _turns(records: Sequence[dict[str, Any]], images: int) -> list[Turn]:
    first = records[0]
    if "role" in first:
        turns = [_message(record) for record in records]
        # Many corpora in this form mark their images as LLaVA does.
        return [_with_places(turn) for turn in turns] if images and not _places(turns) else turns
    if "from" in first:
        return [_with_places(Turn(_role(r.get("from")), [_text(r.get("value"))])) for r in records]
    if "user" in first and "assistant" in first:
        turns = [
            Turn(role, [_text(record.get(role))])
            for record in records
            for role in ("user", "assistant")
        ]
        return [Turn("user", [*[None] * images, *turns[0].content]), *turns[1:]]
    raise _Malformed(
        f"has turns with the keys {', '.join(first)[:100]}, and not from and value, "
        "user and assistant, or role and content"
    )


def _message(record: Mapping[str, Any]) -> Turn:
    more = {k: v for k, v in record.items() if k not in ("role", "content") and v is not None}
    content = record.get("content")
    if content is None and more:
        return Turn(_role(record.get("role")), [], more)
    parts = content if isinstance(content, list) else [content]
    return Turn(_role(record.get("role")), [_part(part) for part in parts], more)


def _part(part: Any) -> str | None:
    if not isinstance(part, dict):
        return _text(part)
    if part.get("type") in _IMAGE_TYPES:
        return None
    if part.get("type") in _TEXT_TYPES:
        return _text(part.get("text"))
    raise _Malformed(f"has a part of the type {str(part.get('type'))[:40]!r}, not text or image")


def _role(name: Any) -> str:
    if not isinstance(name, str) or name.lower() not in ROLES:
        raise _Malformed(f"has the role {str(name)[:40]!r}, which is none of {', '.join(ROLES)}")
    return ROLES[name.lower()]


def _text(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise _Malformed("has a turn without text")
    return str(value)


def _with_places(turn: Turn) -> Turn:
    texts = "".join(filter(None, turn.content)).split(IMAGE_PLACE) if turn.content else []
    return replace(turn, content=[each for text in texts for each in (None, text)][1:])


def _places(turns: Sequence[Turn]) -> int:
    return sum(part is None for turn in turns for part in turn.content)


def _joined(content: Sequence[str | None], path: str) -> Iterator[str | None]:
    """Neighbouring texts become one, so that two halves cannot make a special token unseen."""
    for is_image, parts in groupby(content, lambda part: part is None):
        if is_image:
            yield from parts
        elif (text := "".join(filter(None, parts))) or len(content) == 1:
            yield as_text(text, path)
