"""The recipe: all that decides an output's ids and members.

An option that is at its default is left out. So a key that a later release adds is absent from
older outputs, and there means the behaviour before the key existed.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from pipeline.errors import UsageError
from pipeline.job.options import Job
from pipeline.job.validation import flag_name

RULES = 1
"""Raise this when a change to decoding or sizing gives an ordinary image other pixels."""

_MODELS = {"weights": "--model", "model_config": "--model", "clip": "--clip"}


def token_recipe(job: Job, digests: Mapping[str, str], config: Mapping[str, Any]) -> dict[str, Any]:
    return canonical(
        {
            "rules": RULES,
            "weights": digests["model"],
            "model_config": config,
            "views": sorted(map(str, job.views)),
            "images": sorted({name.lower() for name in job.images}),
            "drop": sorted({name.lower() for name in job.drop}),
            "keep_images": job.keep_images,
            "min_side": job.min_side,
            "max_aspect": job.max_aspect,
            "clip": digests.get("clip"),
            "min_clip_score": job.min_clip_score,
            "clip_labels": job.clip_labels,
            "clip_template": job.clip_template if job.clip_labels else None,
            "clip_embeddings": job.clip_embeddings,
        }
    )


def canonical(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """As it reads back from JSON, less the keys that are not set."""
    stored = json.loads(json.dumps(recipe))
    return {k: v for k, v in stored.items() if v is not False and v not in (None, [], {}, "")}


def check_recipe(output: str, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    stored, asked = canonical(stored), canonical(asked)
    keys = [key for key in {**asked, **stored} if stored.get(key) != asked.get(key)]
    if not keys:
        return
    was, now, remedies = [], [], []
    for key in keys:
        old, new = stored.get(key), asked.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            inner = [name for name in {**old, **new} if old.get(name) != new.get(name)]
            old, new = ([f"{name}={side.get(name)}" for name in inner] for side in (old, new))
        was.append(_phrase(key, old))
        now.append(_phrase(key, new))
        remedies.append(_remedy(key, old))
    raise UsageError(
        f"{output} was written with {' and '.join(was)}, but this job asks for "
        f"{' and '.join(now)}.\nChoose another output, or {' and '.join(dict.fromkeys(remedies))}."
    )


def _label(key: str) -> str:
    return "view" if key == "views" else key


def _phrase(key: str, value: Any) -> str:
    if value is None or value is True:
        return _label(key) if value else f"no {_label(key)}"
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    is_digest = len(text) == 64 and text.isalnum()
    return f"{_label(key)} {'sha256:' + text[:12] if is_digest else text}"


def _remedy(key: str, stored: Any) -> str:
    if key in _MODELS and stored is not None:
        return f"pass the same {_MODELS[key]} as before"
    if _label(key) not in Job.model_fields:
        return "use the options and the release that wrote it"
    flag = flag_name(_label(key))
    if stored is None:
        return f"leave out {flag}"
    values = stored if isinstance(stored, list) else [stored]
    return "pass " + " ".join(flag if value is True else f"{flag} {value}" for value in values)
