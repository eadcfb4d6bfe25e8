"""A worker's answer to one fixed input. An output stores one, and later workers must agree."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pipeline.errors import NotFoundError
from pipeline.output.layout import META, Output
from pipeline.output.records import from_mapping

log = logging.getLogger(__name__)

PROBE = META + "probe.json"


@dataclass(frozen=True)
class Probe:
    name: str
    """Of the fixed input. Probes of different names cannot be compared."""
    values: Sequence[float]
    discrete: bool
    """The values are ids, which are equal or not. Otherwise they have a distance."""
    tolerance: float
    """The `distance` that this worker's rounding explains."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """For people: the device, the precision and the libraries that gave it."""

    def distance(self, other: Probe) -> float:
        """The share of ids that differ, or the difference's norm as a share of the values' norm."""
        ours, theirs = self.values, other.values
        if len(ours) != len(theirs) or self.discrete != other.discrete:
            return 1.0
        if self.discrete:
            return sum(a != b for a, b in zip(ours, theirs, strict=True)) / len(ours)
        norm = max(math.hypot(*ours), math.hypot(*theirs))
        return math.dist(ours, theirs) / norm if norm else 0.0

    def agrees_with(self, other: Probe) -> bool:
        return self.distance(other) <= max(self.tolerance, other.tolerance)


@dataclass(frozen=True)
class StoredProbe:
    fingerprint: str
    """Of the recipe that it belongs to."""
    probe: Probe
    workers: Sequence[str]
    """Those that had given it when it was stored."""


def read_probe(output: Output, fingerprint: str) -> StoredProbe | None:
    """None unless the output has a readable probe for this recipe."""
    try:
        record = json.loads(output.read(PROBE))
        probe = from_mapping(Probe, record["probe"])
        numbers = [probe.tolerance, *probe.values]
        if not probe.values or not all(map(math.isfinite, numbers)):
            raise ValueError("it holds no numbers")
        if not isinstance(probe.settings, dict):
            raise TypeError("its settings are no mapping")
        stored = StoredProbe(record["fingerprint"], probe, [*map(str, record["workers"])])
    except NotFoundError:
        return None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        log.warning("%s of %s is damaged, so this run's workers replace it.", PROBE, output)
        return None
    return stored if stored.fingerprint == fingerprint else None
