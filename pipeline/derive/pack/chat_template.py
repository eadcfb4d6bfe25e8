"""Renders a chat template in Jinja's sandbox, with the names that `transformers` gives it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.derive.pack.vocabulary import MAX_CHARACTERS, too_many_characters
from pipeline.errors import SampleError, UsageError

TODAY = "strftime_now"
MAX_REPEAT = 10_000


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template comes with a download, and one product could take all memory."""

    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if any(isinstance(side, int) and abs(side) > MAX_REPEAT for side in (left, right)):
            _raise(f"it uses {operator} with a number over {MAX_REPEAT:,}")
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    """`{% generation %}` encloses what the assistant says."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]
    enclose: Callable[[str], str]
    is_used = False

    def parse(self, parser: Parser) -> nodes.Node:
        line, self.is_used = next(parser.stream).lineno, True
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render"), [], [], body).set_lineno(line)

    def _render(self, caller: Callable[[], str]) -> str:
        return self.enclose(caller())


class ChatTemplate:
    def __init__(
        self,
        name: str,
        source: str,
        named_tokens: Mapping[str, str],
        today: date | None,
        enclose: Callable[[str], str],
    ) -> None:
        """`enclose` is applied to each `{% generation %}` block."""
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _raise
        if today:
            sandbox.globals[TODAY] = lambda format: today.strftime(format)
        generation = sandbox.extensions[_Generation.identifier]
        assert isinstance(generation, _Generation)
        generation.enclose = enclose
        try:
            self._template = sandbox.from_string(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise UsageError(
                f"The chat template of {name} cannot be read: {error}. Mend it."
            ) from None
        self._variables = {**named_tokens, "tools": None, "documents": None}
        self.has_generation_blocks = generation.is_used
        self.has_generation_prompt = "add_generation_prompt" in source

    def render(self, messages: Sequence[Mapping[str, Any]], prompt: bool = False) -> str:
        """`prompt` adds the opening of the assistant's next turn."""
        blocks, size = [], 0
        try:
            for block in self._template.generate(
                messages=messages, add_generation_prompt=prompt, **self._variables
            ):
                blocks.append(block)
                if (size := size + len(block)) > 2 * MAX_CHARACTERS:
                    break
        except Exception as error:  # a template is a program, and can raise anything
            detail = f"the chat template fails on it: {str(error)[:200]}"
            raise SampleError("chat_template", detail) from None
        if size > 2 * MAX_CHARACTERS:
            raise too_many_characters()
        return "".join(blocks)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
