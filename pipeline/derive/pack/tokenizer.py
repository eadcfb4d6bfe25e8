"""Reads the language model's files: its tokenizer, its ids for images, and its chat template."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.derive.pack.image_template import (
    DEFAULT,
    PRESETS,
    ImageTemplate,
    Preset,
    parse_image_template,
    preset_of,
)
from pipeline.errors import StorageError, UsageError
from pipeline.extras import import_extra
from pipeline.shards.fields import read_json
from pipeline.storage.folders import open_folder
from pipeline.storage.hub import HubFolder
from pipeline.text import decode_text

DEFINITION, CONFIG, SETTINGS = "tokenizer.json", "config.json", "tokenizer_config.json"
TOKEN_MAP, CHAT_TEMPLATE = "special_tokens_map.json", "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
_OTHER_FILES = (CONFIG, SETTINGS, TOKEN_MAP, CHAT_TEMPLATE, PROCESSOR_TEMPLATE)
MAX_ID = 2**31 - 1  # Megatron stores int32
ADD_IT = "Add it, or pass the language model that reads these image tokens."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenizerFiles:
    """What the driver read, so that workers need neither the hub nor the same folder."""

    name: str
    definition: bytes = field(repr=False)  # tokenizer.json
    pad_token_id: int
    vocab_size: int
    """Every id of a sequence is below it."""
    template_name: str
    """A preset's name, or the template as it was given."""
    image_template: ImageTemplate
    code_ids: np.ndarray = field(repr=False)
    """The language model's id for each code."""
    named_tokens: Mapping[str, str]
    """Such as `eos_token`."""
    family: str | None
    """The image encoder's. LLaDA2.0-Uni's has no name."""
    chat_template: str | None = field(repr=False)

    def describe(self) -> dict[str, Any]:
        consecutive = bool(np.all(np.diff(self.code_ids.astype(np.int64)) == 1))
        recipe = {
            "text_tokenizer": hashlib.sha256(self.definition).hexdigest(),
            "image_token_offset": int(self.code_ids[0]) if consecutive else None,
            "pad_token_id": self.pad_token_id,
            "image_template": None,
            "image_marks": None,
        }
        if self.template_name != DEFAULT or self.family:
            pieces = self.image_template.pieces
            marks = json.dumps([getattr(piece, "name", piece) for piece in pieces]).encode()
            digest = hashlib.sha256(marks + self.code_ids.tobytes()).hexdigest()
            recipe |= {"image_template": self.template_name, "image_marks": digest}
        return recipe


def read_text_tokenizer(
    model: str, codebook_size: int, family: str | None = None, image_template: str | None = None
) -> TokenizerFiles:
    """`model` is a folder, URL or hub id, or the tokenizer.json in one."""
    if model.rpartition("/")[2] == DEFINITION:
        model = model.removesuffix(DEFINITION).removesuffix("/") or "."
    folder = open_folder(model, [DEFINITION], usual_files=_OTHER_FILES)
    name = folder.name
    if isinstance(folder, HubFolder):
        name = f"{folder.repo}/{folder.prefix}".rstrip("/") + f"@{folder.commit}"
    try:
        present = (file for file in (DEFINITION, *_OTHER_FILES) if file in folder.files)
        files = {file: folder.read(file) for file in present}
    except StorageError as error:
        raise UsageError(f"bad --text-tokenizer: {error}") from None
    if CONFIG not in files:
        raise UsageError(
            f"{name} has no {CONFIG}. Add one with image_token_offset and pad_token_id."
        )
    return _parse(name, files, codebook_size, family, image_template)


def load_definition(name: str, definition: bytes | Mapping[str, Any]) -> Any:
    tokenizers = import_extra("tokenizers", "train")
    try:
        parsed = json.loads(definition) if isinstance(definition, bytes) else definition
        return tokenizers.Tokenizer.from_str(
            json.dumps({**parsed, "truncation": None, "padding": None})
        )
    except Exception as error:  # tokenizers raises a bare Exception
        raise UsageError(
            f"{DEFINITION} of {name} cannot be loaded: {error}. Download it again."
        ) from None


def _parse(
    name: str, files: Mapping[str, bytes], codes: int, family: str | None, asked: str | None
) -> TokenizerFiles:
    config, settings = _object(name, files, CONFIG), _object(name, files, SETTINGS)
    config = {**_mapping(config.get("text_config")), **_without_nulls(config)}
    named = {**_named_tokens(_object(name, files, TOKEN_MAP)), **_named_tokens(settings)}
    tokens: dict[str, int] = load_definition(name, files[DEFINITION]).get_vocab()
    stated = config["vocab_size"] if type(config.get("vocab_size")) is int else 0
    size = max(stated, max(tokens.values(), default=0) + 1)

    asked = asked or preset_of(family)
    preset = PRESETS.get(asked) or PRESETS[preset_of(family)]
    text = preset.template if asked in PRESETS else asked
    template = parse_image_template(text, {**preset.defaults, **config, **named})
    if beyond := [each for each in template.pieces if type(each) is int and not 0 <= each < size]:
        raise UsageError(
            f"The image template {asked} has the id {beyond[0]}, but {name} has {size:,} ids. "
            "Pass the language model that reads these image tokens, or another --image-template."
        )
    code_ids = _code_ids(name, config, tokens, size, codes, template, preset)
    if stated and (largest := int(code_ids.max())) >= stated and not preset.codes_follow_text:
        log.warning(
            "Image ids reach %d, but vocab_size of %s is %d: enlarge its embeddings to train.",
            *(largest, name, stated),
        )
    pad = config.get("pad_token_id", tokens.get(named.get("pad_token", "")))
    pad = _checked_id(name, "pad_token_id", pad, MAX_ID)
    return TokenizerFiles(
        name=name,
        definition=files[DEFINITION],
        pad_token_id=pad,
        vocab_size=max(size, int(code_ids.max()) + 1, pad + 1),
        template_name=asked,
        image_template=template,
        code_ids=code_ids,
        named_tokens=named,
        family=family,
        chat_template=_chat_template(name, files, settings),
    )


def _code_ids(
    name: str,
    config: Mapping[str, Any],
    tokens: Mapping[str, int],
    size: int,
    codes: int,
    template: ImageTemplate,
    preset: Preset,
) -> np.ndarray:
    offset = config.get("image_token_offset") if template.offset is None else template.offset
    if offset is None and preset.code_name:
        known = {**tokens, **_mapping(config.get("vocabulary_map"))}
        names = [preset.code_name(code) for code in range(codes)]
        if lacking := next((each for each in names if each not in known), None):
            raise UsageError(
                f"{name} has no token {lacking}, and no image_token_offset in {CONFIG}. {ADD_IT}"
            )
        return np.array([_checked_id(name, each, known[each], MAX_ID) for each in names], "<u4")
    if offset is None:
        offset = size if preset.codes_follow_text else preset.offset
    offset = _checked_id(name, "image_token_offset", offset, MAX_ID - codes)
    return np.arange(offset, offset + codes, dtype="<u4")


def _checked_id(name: str, key: str, value: Any, most: int) -> int:
    if type(value) is not int or not 0 <= value <= most:
        raise UsageError(f"{CONFIG} of {name} needs an id under {key}, but has {value!r}. {ADD_IT}")
    return value


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    nested = (settings.get(f"{kind}_special_tokens") for kind in ("extra", "model_specific"))
    entries = {key: value for each in (*nested, settings) for key, value in _mapping(each).items()}
    texts = {key: _mapping(value).get("content", value) for key, value in entries.items()}
    return {k: text for k, text in texts.items() if k.endswith("_token") and isinstance(text, str)}


def _chat_template(
    name: str, files: Mapping[str, bytes], settings: Mapping[str, Any]
) -> str | None:
    if CHAT_TEMPLATE in files:
        try:
            return decode_text(files[CHAT_TEMPLATE])
        except ValueError as error:
            raise UsageError(f"{CHAT_TEMPLATE} of {name} {error}. Save it as UTF-8.") from None
    found = settings.get("chat_template")
    if isinstance(found, list):
        defaults = (each for each in map(_mapping, found) if each.get("name") == "default")
        found = next(defaults, {}).get("template")
    found = found or _object(name, files, PROCESSOR_TEMPLATE).get("chat_template")
    return found if isinstance(found, str) else None


def _object(name: str, files: Mapping[str, bytes], file: str) -> dict[str, Any]:
    try:
        return {**read_json(files.get(file, b"{}"))}
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"{file} of {name} is not a JSON object: {error}. Download it again."
        ) from None


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
