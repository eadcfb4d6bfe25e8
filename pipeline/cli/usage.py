"""Mistakes on the command line: they are reported without secrets, and with the next step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from pipeline.storage import redact
from pipeline.wording import some

QUOTE_PATTERNS = (
    "If the shell expanded a pattern into several names, put it in quotes, "
    "as in --input 'shards/*.tar'."
)

# Typer's name for this class differs between its releases.
_ParserError: Any = typer.BadParameter.__base__


class Command(TyperCommand):
    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {name for parameter in self.params for name in parameter.opts}
        named = {argument.partition("=")[0] for argument in args}
        for wrong, right in ("--output", "--to"), ("--to", "--output"):
            if wrong in named - own and right in own:
                ctx.fail(f"This command has no {wrong}. Name the folder to write with {right}.")
        if surplus := super().parse_args(ctx, args):
            ctx.fail(f"Too many arguments: {some([*map(redact, surplus)])}. {QUOTE_PATTERNS}")
        return []


class Commands(TyperGroup):
    """The parser's errors quote arguments, and those may be URLs with passwords or signatures."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[__name__] = [*args]
        with _without_secrets(ctx.meta[__name__]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _without_secrets(ctx.meta[__name__]):
            return super().invoke(ctx)


@contextmanager
def _without_secrets(arguments: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except _ParserError as error:
        # An argument at a time, since a URL's spaces cannot be told from those of a message.
        for argument in arguments:
            for value in argument, argument.partition("=")[2]:
                for spell in str, repr:
                    error.message = error.message.replace(spell(value), spell(redact(value)))
        raise
