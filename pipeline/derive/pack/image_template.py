"""An image template says which ids stand around an image's codes, and between its rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import UsageError

DEFAULT = "llada"
_CODES = re.compile(r"\{codes(?:\+(?P<offset>\d{1,10}))?(?::(?P<between>(?:[^{}]|\{\w+\})*))?\}")
_NAME = re.compile(r"\{(\w+)\}")
_SIDE = re.compile(r"\{(?:rows|columns)\}")
_ADVICE = (
    "It holds {codes} once, with marks, {rows} and {columns} around it, "
    "as in '<boi>{rows}*{columns}{codes:<eol>}<eoi>'."
)


@dataclass(frozen=True)
class Preset:
    """A language model's layout. `image_token_offset` in config.json outranks its rule for ids."""

    template: str
    defaults: Mapping[str, str | int] = field(default_factory=dict)
    """For the names in braces that the model's files do not define."""
    code_name: Callable[[int], str] | None = None
    offset: int | None = None
    codes_follow_text: bool = False
    """The model embeds codes apart from text, so they get the ids after its vocabulary."""


def _emu_name(code: int) -> str:
    return f"<|visual token {code:06d}|>"


def _chameleon_name(code: int) -> str:
    return f"IMGIMG{str(code).translate(str.maketrans('0123456789', 'ABCDEFGHIJ'))}Z"


PRESETS = {
    DEFAULT: Preset(
        "<|image|><|reserved_token_{rows}|><|reserved_token_{columns}|><boi>{codes}<|/image|>"
    ),
    "glm-image": Preset(
        "{image_start_token_id}{codes}{image_end_token_id}",
        {"image_start_token_id": 16384, "image_end_token_id": 16385},
        offset=0,
    ),
    "emu3.5": Preset(
        "{boi_token}{rows}*{columns}{image_wrapper_token}{codes:{eol_token}}{eoi_token}",
        {
            "boi_token": "<|img_start|>",
            "image_wrapper_token": "<|img_token_start|>",
            "eol_token": "<|img_end_of_row|>",
            "eoi_token": "<|img_end|>",
        },
        code_name=_emu_name,
    ),
    "emu3": Preset(
        "{boi_token}{rows}*{columns}{image_wrapper_token}"
        "{codes:<|extra_200|>}<|extra_200|>{eof_token}{eoi_token}",
        {
            "boi_token": "<|image start|>",
            "image_wrapper_token": "<|image token|>",
            "eof_token": "<|extra_201|>",
            "eoi_token": "<|image end|>",
        },
        code_name=_emu_name,
    ),
    "chameleon": Preset(
        "{boi_token}{codes}{eoi_token}",
        {"boi_token": "<racm3:break>", "eoi_token": "<eoss>"},
        code_name=_chameleon_name,
    ),
    "janus": Preset(
        "{boi_token}{codes}", {"boi_token": "<begin_of_image>"}, codes_follow_text=True
    ),
    "dimoo": Preset("{126349}{codes:{126084}}{126084}{126350}", offset=126356),
}
_PRESET_OF_FAMILY = {"vqmodel": "dimoo"}


def preset_of(family: str | None) -> str:
    name = _PRESET_OF_FAMILY.get(family or "", family)
    return name if name and name in PRESETS else DEFAULT


@dataclass(frozen=True)
class Mark:
    """One token, found by its name. The name may hold `{rows}` and `{columns}`."""

    name: str

    @property
    def is_fixed(self) -> bool:
        return not _SIDE.search(self.name)


Piece = Mark | int | str
"""A token by its name or its id, or text to tokenize."""


@dataclass(frozen=True)
class ImageTemplate:
    before: tuple[Piece, ...]
    between_rows: tuple[Piece, ...]
    after: tuple[Piece, ...]
    offset: int | None
    """Of `{codes+OFFSET}`."""

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return self.before + self.between_rows + self.after

    def mark_pattern(self) -> re.Pattern[str]:
        """Matches the name of each of its marks, at any size."""
        names = (_SIDE.split(each.name) for each in self.pieces if isinstance(each, Mark))
        return re.compile("|".join(r"\d+".join(map(re.escape, name)) for name in names) or "(?!)")


def with_sides(text: str, rows: int, columns: int) -> str:
    return text.replace("{rows}", str(rows)).replace("{columns}", str(columns))


def parse_image_template(template: str, names: Mapping[str, Any]) -> ImageTemplate:
    """`names` has the tokens and ids that braces may name, such as `boi_token`."""
    found = list(_CODES.finditer(template))
    if len(found) != 1:
        raise UsageError(
            f"--image-template {template!r} is neither a preset ({', '.join(PRESETS)}) "
            f"nor a template. {_ADVICE}"
        )
    (codes,) = found
    texts = template[: codes.start()], codes["between"] or "", template[codes.end() :]
    before, between, after = (_pieces(text, names) for text in texts)
    return ImageTemplate(before, between, after, int(codes["offset"]) if codes["offset"] else None)


def _pieces(text: str, names: Mapping[str, Any]) -> tuple[Piece, ...]:
    pieces: list[Piece] = []
    for number, part in enumerate(re.split(r"(<[^<>]+>|\{(?!rows\}|columns\})\w+\})", text)):
        if name := _NAME.fullmatch(part) if number % 2 else None:
            pieces.append(_named(name[1], names))
        elif {"{", "}"} & set(_SIDE.sub("", part)):
            raise UsageError(f"--image-template has a stray brace in {part!r}. {_ADVICE}")
        elif part:
            pieces.append(Mark(part) if number % 2 else part)
    return tuple(pieces)


def _named(name: str, names: Mapping[str, Any]) -> Piece:
    value = int(name) if re.fullmatch(r"[0-9]{1,10}", name) else names.get(name)
    if type(value) is int:
        return value
    if isinstance(value, str) and name.endswith("_token"):
        return Mark(value)
    raise UsageError(
        f"--image-template has {{{name}}}, which is no token of tokenizer_config.json and no id "
        "of config.json. Write the token itself, or its id in braces."
    )
