"""The files that tell another program which shards of an export to read."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from pipeline.output.layout import CARD
from pipeline.shards.naming import is_excluded

_PARQUET_CARD = b"""\
---
configs:
- config_name: default
  data_files:
  - split: train
    path: "**/*.parquet"
tags:
- shardtok
---

Parquet files, exported by shardtok. The header above keeps Hugging Face `datasets` out of `_meta`.
"""


def energon_indexes(recipe: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, bytes]:
    """`sizes` has the samples of each finished shard."""
    splits: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    for shard in sizes:
        split = "val" if is_excluded(shard, recipe.get("val_shards", ())) else "train"
        splits[split].append(re.sub(r"[\\{}]", r"\\\g<0>", shard))  # Energon expands braces
    dataset = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
    return {
        ".nv-meta/dataset.yaml": _yaml(dataset),
        # The counts come first, as Energon needs one for each shard of a split.
        ".nv-meta/.info.json": json.dumps({"shard_counts": sizes}, indent=2).encode(),
        ".nv-meta/split.yaml": _yaml({"split_parts": splits, "exclude": []}),
    }


def parquet_indexes(recipe: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, bytes]:
    return {CARD: _PARQUET_CARD}


def _yaml(value: Mapping[str, Any]) -> bytes:
    return yaml.safe_dump(value, allow_unicode=True, sort_keys=False).encode()
