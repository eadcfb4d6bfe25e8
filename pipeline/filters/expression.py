"""`--where`: a condition in Python's syntax, which simpleeval evaluates without `eval`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import simpleeval

from pipeline.errors import UsageError
from pipeline.filters.candidate import IMAGE_COLUMNS, Candidate

MOST_CHARACTERS = 10_000
_EXAMPLE = "json.punsafe < 0.1 and (json.lang == 'en' or width >= 512)"
_COMPARISONS = ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn
_ARITHMETIC = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.USub
_STRUCTURE = ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.BinOp, ast.Compare, ast.Call
_LEAVES = ast.Name, ast.Constant, ast.Load
_CONSTANTS = {"true": True, "false": False}


def _or_missing(function: Callable[..., Any], *arguments: Any) -> Any:
    """None, which is false, if a value is missing or of a type that does not suit."""
    if any(argument is None for argument in arguments):
        return None
    try:
        return function(*arguments)
    except (TypeError, ValueError, ArithmeticError, simpleeval.InvalidExpression):
        return None


_OPERATORS: dict[type, Callable[..., Any]] = {
    **{kind: partial(_or_missing, simpleeval.DEFAULT_OPERATORS[kind]) for kind in _COMPARISONS},
    **{kind: partial(_or_missing, simpleeval.DEFAULT_OPERATORS[kind]) for kind in _ARITHMETIC},
    ast.Not: operator.not_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exists": lambda value: value is not None,
    **{
        each.__name__: partial(_or_missing, each) for each in (len, min, max, abs, float, str.lower)
    },
}


class Where:
    """With several images in a sample, the condition must hold for each of them."""

    def __init__(self, text: str) -> None:
        paths = _Paths()
        try:
            if len(text) > MOST_CHARACTERS:
                raise SyntaxError(f"it is over {MOST_CHARACTERS:,} characters; use --keep")
            tree = ast.parse(f"({text}\n)", mode="eval").body
            if isinstance(tree, ast.Tuple):
                raise SyntaxError("it is empty, or has a comma in place of `and`")
            self._text = ast.unparse(tree)
            self._tree = paths.visit(tree)
        except (SyntaxError, ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UsageError(f"--where cannot be read ({cause}). An example: {_EXAMPLE}") from None
        self.paths = frozenset(paths.found)
        self.required = self.paths - paths.optional

    @property
    def recipe(self) -> Mapping[str, Any]:
        return {"where": self._text}

    def __call__(self, sample: Candidate) -> str | None:
        values = {path: sample.values(path) for path in self.paths}
        images = max((len(values[path]) for path in self.paths if path in IMAGE_COLUMNS), default=1)
        for image in range(max(1, images)):
            names = {
                p: each[min(image, len(each) - 1)] if each else None for p, each in values.items()
            }
            evaluator = simpleeval.SimpleEval(_OPERATORS, _FUNCTIONS, names)
            if not evaluator.eval(self._text, self._tree):
                return "where"
        return None


class _Paths(ast.NodeTransformer):
    """Makes one name of each path, such as `json.tags[0]`, and refuses all but plain syntax."""

    def __init__(self) -> None:
        self.found: set[str] = set()
        self.optional: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name) and node.id in _CONSTANTS:
            return ast.Constant(_CONSTANTS[node.id])
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            self.found.add(path := _path(node))
            return ast.Name(path, ast.Load())
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return ast.Constant(tuple(map(_constant, node.elts)))  # type: ignore[arg-type]
        if isinstance(node, ast.Call):
            return self._call(node)
        is_none = isinstance(node, ast.Constant) and node.value is None
        if is_none or isinstance(node, ast.Is | ast.IsNot):
            raise SyntaxError("test for a missing value with exists(NAME)")
        if not isinstance(node, _COMPARISONS + _ARITHMETIC + _STRUCTURE + _LEAVES):
            raise SyntaxError(f"it has no {ast.unparse(node) or type(node).__name__}")
        return self.generic_visit(node)

    def _call(self, node: ast.Call) -> ast.Call:
        name = ast.unparse(node.func)
        if name not in _FUNCTIONS or node.keywords:
            raise SyntaxError(f"{name} is not one of the functions {', '.join(_FUNCTIONS)}")
        if name == "exists":
            if len(node.args) != 1:
                raise SyntaxError("exists takes one name")
            self.optional.add(_path(node.args[0]))
        return ast.Call(node.func, [self.visit(argument) for argument in node.args], [])


def _constant(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in _CONSTANTS:
        return _CONSTANTS[node.id]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise SyntaxError(
            f"a list holds numbers and quoted text, not {ast.unparse(node)}"
        ) from None


def _path(node: ast.AST) -> str:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return f"{_path(node.value)}.{node.attr}"
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return f"{_path(node.value)}.{node.slice.value!s}"
    raise SyntaxError(f"{ast.unparse(node)} is not the name of a field")
