"""Job files: YAML whose keys are the options."""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import Any

import yaml

from pipeline.errors import StorageError, UsageError
from pipeline.storage import Storage, redact


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `workers: 1:8` as 68 and `00010` as 8, and lets a repeated key win."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if re.fullmatch(r"[-+]?(0|[1-9][\d_]*)", node.value):
            return int(node.value.replace("_", ""))
        return float(node.value) if re.fullmatch(r"[-+]?\d*\.\d+", node.value) else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value} is given twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)


def is_job_file(url: str) -> bool:
    return url.lower().endswith((".yaml", ".yml"))


def read_job_file(url: str) -> dict[str, Any]:
    name = redact(url)
    try:
        values = yaml.load(Storage().read(url), _Loader)
    except StorageError as error:
        raise UsageError(f"bad job file: {error}") from None
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(
            f"{name}{line}: {error.problem}. Indent with spaces, and put values that hold "
            "{, * or ': ' in quotes."
        ) from None
    except yaml.YAMLError:
        raise UsageError(f"{name} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise UsageError(f"{name} should hold `key: value` lines, such as `input: s3://corpus`.")
    return {str(key): value for key, value in values.items()}
