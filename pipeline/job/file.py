"""Job files: YAML whose keys are the options."""

from __future__ import annotations

import re
from collections.abc import Hashable
from itertools import chain
from typing import Any

import yaml

from pipeline.errors import StorageError, UsageError
from pipeline.storage import Storage, redact
from pipeline.wording import size

MAX_FILE_BYTES, MAX_DEPTH = 16_000_000, 32
MAX_ALIASED = 1_000_000
"""The values and characters that aliases may add. Nested ones multiply."""

_TAG = "tag:yaml.org,2002:"
_GUESSED = {_TAG + name for name in ("bool", "int", "float", "timestamp")}
_PLAIN_VALUE = re.compile(r"true|false|yes|no|on|off|-?(0|[1-9]\d{0,19})(\.\d+)?", re.IGNORECASE)


class _LimitError(Exception):
    """The message continues a sentence that starts with the file's name."""


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `workers: 1:8` as 68 and `00010` as 8, and lets a repeated key win."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._depth = self._aliased = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        self._check_depth(self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            # An alias inside its own anchor has no extent yet, and no end.
            length, depth = self._extents.get(node, (0, MAX_DEPTH))
            self._check_depth(self._depth + depth)
            self._aliased += length
            if self._aliased > MAX_ALIASED:
                raise _LimitError(f"has aliases that add over {MAX_ALIASED:,} characters")
        else:
            self._extents[node] = self._extent(node)
        return node

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        """Its size and its depth, with the aliases written out."""
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1, 1
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes, depths = zip((0, 0), *(self._extents[child] for child in children), strict=True)
        return sum(sizes) + 1, max(depths) + 1

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _LimitError(f"is nested more than {MAX_DEPTH} levels deep")

    def construct_document(self, node: yaml.Node) -> Any:
        # As with flags, each option converts its own text. Only fsspec needs YAML's types.
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.value != "storage_options":
                for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    item.tag = _TAG + "str" if item.tag in _GUESSED else item.tag
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag in _GUESSED and not _PLAIN_VALUE.fullmatch(str(node.value)):
            node.tag = _TAG + "str"
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value} is given twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def is_job_file(url: str) -> bool:
    return url.lower().endswith((".yaml", ".yml"))


def read_job_file(url: str) -> dict[str, Any]:
    name = redact(url)
    try:
        if (file := Storage().stat(url)) and file.size > MAX_FILE_BYTES:
            raise _LimitError(f"is larger than {size(MAX_FILE_BYTES)}")
        values = yaml.load(Storage().read(url), _Loader)
    except _LimitError as error:
        raise UsageError(
            f"{name} {error}, which is over the limit for a job file. Give each option a plain "
            "value or a list, and put a long list of inputs in a .txt file."
        ) from None
    except StorageError as error:
        raise UsageError(f"bad job file: {error}") from None
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the line, a tag or an alias, which may be a secret.
        problem = re.sub(r"(?<=tag|ias) ['\"].*", "", error.problem or "")
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(
            f"{name}{line}: {problem}. Indent with spaces, and put values that hold "
            "{, *, ! or ': ' in quotes."
        ) from None
    except yaml.YAMLError:
        raise UsageError(f"{name} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise UsageError(f"{name} should hold `key: value` lines, such as `input: s3://corpus`.")
    return {str(key): value for key, value in values.items()}
