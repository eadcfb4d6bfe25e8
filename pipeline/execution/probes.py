"""Decides by their probes which workers may take work.

The reference is the output's stored probe. Where there is none, the first worker may be the bad
one, so nobody works until more than half of the workers have given the same probe.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pipeline.errors import UsageError
from pipeline.execution.plan import Plan
from pipeline.output.probe import PROBE, Probe, StoredProbe, read_probe
from pipeline.wording import some

WITNESSES = 2
"""A probe that this many workers gave is not doubted again."""


class ProbeCheck:
    def __init__(self, fingerprint: str = "", stored: StoredProbe | None = None) -> None:
        self._fingerprint, self._reference = fingerprint, stored
        self._undecided: dict[str, Probe] = {}
        self._refused: dict[str, Probe] = {}
        self._unsaved = False

    @classmethod
    def for_plan(cls, plan: Plan) -> ProbeCheck:
        output, fingerprint = plan.state.output, plan.state.manifest.fingerprint
        # An output without a shard has no ids that new ones must agree with.
        is_empty = not plan.state.ledger.done and not plan.state.files
        return cls(fingerprint, None if is_empty else read_probe(output, fingerprint))

    def offer(self, worker: str, probe: Probe) -> None:
        if self._reference and self._reference.probe.name != probe.name:
            self._reference = None
        self._undecided[worker] = probe

    def is_undecided(self, worker: str) -> bool:
        return worker in self._undecided

    def decide(self, to_come: int) -> Iterator[tuple[str, UsageError]]:
        """Yields the workers that are refused, and why. `to_come` may still offer a probe.

        Raises UsageError if there is no telling which workers are right.
        """
        if self._undecided and not self._reference:
            self._vote(to_come)
        while self._undecided and (reference := self._reference):
            worker, probe = self._undecided.popitem()
            if not probe.agrees_with(reference.probe):
                self._refused[worker] = probe
                yield worker, refusal(probe, reference.probe)
            elif len(reference.workers) < WITNESSES and worker not in reference.workers:
                self._store(replace(reference, workers=[*reference.workers, worker]))
        self._doubt_a_lone_witness()

    def take_unsaved(self) -> StoredProbe | None:
        unsaved, self._unsaved = self._unsaved, False
        return self._reference if unsaved else None

    def _store(self, reference: StoredProbe) -> None:
        self._reference, self._unsaved = reference, True

    def _vote(self, to_come: int) -> None:
        offers = self._undecided
        if len(offers) <= to_come:
            return
        group = _largest_group(offers)
        if 2 * len(group) > len(offers) + to_come:
            self._store(StoredProbe(self._fingerprint, offers[group[0]], group[:WITNESSES]))
        elif not to_come:
            other = next(name for name in offers if name not in group)
            raise UsageError(
                f"the workers disagree on the probe, and no majority shows which are right. "
                f"Between {group[0]} and {other}, {_difference(offers[other], offers[group[0]])}. "
                "Check both machines, or run with more workers."
            )

    def _doubt_a_lone_witness(self) -> None:
        if not self._reference or len(self._reference.workers) >= WITNESSES:
            return
        if len(group := _largest_group(self._refused)) >= WITNESSES:
            raise UsageError(
                f"{some(group)} agree with each other on the probe, but not with the output's, "
                f"which only {some(self._reference.workers)} gave: "
                f"{_difference(self._refused[group[0]], self._reference.probe)}. "
                f"Check the finished shards with `shardtok verify --recompute`. {_WAY_OUT}"
            )


_WAY_OUT = f"To go on with different ids in the same output, delete its {PROBE}."


def _largest_group(offers: dict[str, Probe]) -> list[str]:
    """Workers that agree with the first of them, which is the most precise one."""
    groups: dict[str, list[str]] = {}
    for name in sorted(offers, key=lambda name: offers[name].tolerance):
        first = next((each for each in groups if offers[each].agrees_with(offers[name])), name)
        groups.setdefault(first, []).append(name)
    return max(groups.values(), key=len, default=[])


def refusal(probe: Probe, reference: Probe) -> UsageError:
    return UsageError(
        f"its probe disagrees with the output's: {_difference(probe, reference)}. Check the "
        f"machine and its libraries' versions. {_WAY_OUT}"
    )


def _difference(probe: Probe, reference: Probe) -> str:
    share, allowed = probe.distance(reference), max(probe.tolerance, reference.tolerance)
    what = f"{share:.0%} of the ids differ" if probe.discrete else f"they differ by {share:.0%}"
    changes = [
        f"{name} {value} against {reference.settings[name]}"
        for name, value in probe.settings.items()
        if reference.settings.get(name, value) != value
    ]
    text = f"{what}, where rounding explains {allowed:.0%}"
    return f"{text} ({', '.join(changes)})" if changes else text
