"""The dataset card. People edit it, so a run changes only its totals."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from pipeline.output.kinds import KINDS
from pipeline.output.records import MALFORMED, digest

if TYPE_CHECKING:
    from pipeline.output.manifest import Manifest

_CARD = """\
---
configs:
- config_name: default
  data_files:
  - split: train
    path: "**/*.tar"
tags:
- webdataset
- shardtok
---

# {title}

WebDataset shards, written by shardtok in format {format}. `index.json` lists the finished ones.

| total | |
|---|---:|
{totals}

## Recipe

Fingerprint `{fingerprint}`.

{recipe}
"""
_FORMAT = re.compile(rb"written by shardtok in format (\d+)")
_TOTALS = re.compile(
    rb"^\| shards \| [\d,]+ \|(\r?\n\| (samples \w+|sequences|tokens) \| [\d,]+ \|)+", re.MULTILINE
)
_RECIPE = re.compile(rb"Fingerprint `(\w+)`\.\s+(\{.*?\n    \})", re.DOTALL)


def new_card(manifest: Manifest, counts: Counter[str], shards: int) -> bytes:
    totals = {
        "shards": shards,
        **{f"samples {name}": counts[name] for name in ("written", "skipped", "filtered")},
        **{name: counts[name] for name in ("removed", "sequences", "tokens") if name in counts},
    }
    described = {"codebook_size": manifest.codebook_size, **manifest.recipe}
    # An indented block, unlike a fenced one, cannot be closed by a label in the recipe.
    recipe = "\n".join("    " + line for line in json.dumps(described, indent=2).splitlines())
    rows = (f"| {name} | {value:,} |" for name, value in totals.items())
    return _CARD.format(
        title=KINDS[manifest.kind].title,
        format=manifest.format,
        totals="\n".join(rows).replace("| removed", "| samples removed"),
        fingerprint=manifest.fingerprint,
        recipe=recipe,
    ).encode()


def updated_card(stored: bytes, new: bytes) -> bytes:
    """The stored card, with the new one's totals and format, and its recipe if that is another."""
    if new.startswith(stored) and not _TOTALS.search(stored):
        return new  # It was cut short.
    for part in (_FORMAT, _TOTALS, _RECIPE):
        old, fresh = part.search(stored), part.search(new)
        if old and fresh and not (part is _RECIPE and old[1] == fresh[1]):
            stored = stored[: old.start()] + fresh[0] + stored[old.end() :]
    return stored


def described_in(card: bytes) -> dict[str, Any] | None:
    """The values of the manifest that a card repeats. None unless they give its fingerprint."""
    if not (match := _RECIPE.search(card)):
        return None
    try:
        recipe = json.loads(match[2])
        codebook_size = recipe.pop("codebook_size")
    except MALFORMED:
        return None
    if digest(recipe) != match[1].decode():
        return None
    stated = _FORMAT.search(card)
    return {
        "format": int(stated[1]) if stated else 2,
        "kind": "tokens" if "views" in recipe else "packed",
        "recipe": recipe,
        "fingerprint": digest(recipe),
        "codebook_size": codebook_size,
    }
