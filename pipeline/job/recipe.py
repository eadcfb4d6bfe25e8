"""The recipe: all that decides an output's ids and members. It follows from the marked options.

An option that is not set is left out. So a key that a later release adds is absent from older
outputs, and there means the behaviour before the key existed.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.errors import UsageError
from pipeline.job.validation import InRecipe, Options, flag_name


def recipe_of(options: Options, resolved: Mapping[str, Any]) -> dict[str, Any]:
    """`resolved` has what only the task can know, such as the digest of a model that is named."""
    recipe = {}
    for name, key, mark in _marked(type(options)):
        recipe[key] = mark.value(options) if mark.value else getattr(options, name)
    return _canonical({**recipe, **resolved})


def check_recipe(
    output: str, stored: Mapping[str, Any], asked: Mapping[str, Any], options: type[Options]
) -> None:
    """Refuses another recipe, and names the flags that would give the stored one."""
    stored, asked = _canonical(stored), _canonical(asked)
    option_of = {key: name for name, key, _ in _marked(options)}
    was, now, remedies = [], [], []
    for key in {**asked, **stored}:
        old, new = stored.get(key), asked.get(key)
        if old == new:
            continue
        remedies.append(options.remedies.get(key) or _remedy(option_of.get(key), old))
        if isinstance(old, dict) and isinstance(new, dict):
            inner = [name for name in {**old, **new} if old.get(name) != new.get(name)]
            old, new = ([f"{name}={side.get(name)}" for name in inner] for side in (old, new))
        was.append(_phrase(key, old))
        now.append(_phrase(key, new))
    if remedies:
        raise UsageError(
            f"{output} was written with {' and '.join(was)}, but this job asks for "
            f"{' and '.join(now)}.\n"
            f"Choose another output, or {' and '.join(dict.fromkeys(remedies))}."
        )


def _marked(options: type[Options]) -> Iterator[tuple[str, str, InRecipe]]:
    """Each key of the recipe, between its option's name and its mark."""
    for name, field in options.model_fields.items():
        for mark in field.metadata:
            if isinstance(mark, InRecipe):
                yield from ((name, key, mark) for key in mark.keys or [name])


def _canonical(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """As it reads back from JSON, less the keys that are not set."""
    stored = json.loads(json.dumps(recipe))
    return {k: v for k, v in stored.items() if v is not False and v not in (None, [], {}, "")}


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 64 and value.isalnum()


def _phrase(key: str, value: Any) -> str:
    label = "view" if key == "views" else key
    if value is None or value is True:
        return label if value else f"no {label}"
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return f"{label} {'sha256:' + text[:12] if _is_digest(value) else text}"


def _remedy(option: str | None, stored: Any) -> str:
    if option is None:
        return "use the options and the release that wrote it"
    flag = flag_name(option)
    if stored is None:
        return f"leave out {flag}"
    if _is_digest(stored) or isinstance(stored, dict):
        return f"pass the same {flag} as before"
    values = stored if isinstance(stored, list) else [stored]
    flags = (flag if value is True else f"{flag} {shlex.quote(str(value))}" for value in values)
    return "pass " + " ".join(flags)
