"""How much padding a shard would have at other lengths and in other views."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pipeline.derive.pack.sequences import LaidOutSample, fill_bins, group_samples
from pipeline.errors import SampleError
from pipeline.images.views import parse_views
from pipeline.job.derive import MAX_LENGTH
from pipeline.output.codec import find_view, pick_view, read_array, read_geometry

LENGTH_FACTORS = (1.25, 1.5, 2, 4)
SMALLER_VIEW = "bucket:512"
WORTH_ADVICE = 0.05
"""The share of padding from which the summary names a remedy."""
_TOKENS, _PADDING = "tokens_with:", "padding_with:"


class PaddingForecast:
    """For one shard. Its counts go into the receipt, so a rerun can still give the advice."""

    def __init__(self, length: int, view: str, views: Sequence[str], is_llada: bool) -> None:
        names = (find_view(views, each, "") or "" for each in views)
        self._length, self._others = length, [name for name in names if name != view]
        has_smaller = any(each.rpartition("=")[2] == SMALLER_VIEW for each in views)
        self._smaller = parse_views([SMALLER_VIEW])[0] if is_llada and not has_smaller else None
        self._view, self._lengths = view, defaultdict[str, list[int]](list)

    def add(self, fields: dict[str, bytes], sample: LaidOutSample) -> None:
        """`fields` has all views. Marks are taken to stay as many as they are."""
        own, grids = pick_view(fields, self._view), [s.grid for s in sample.spans if s.grid]
        rest = sample.length - sum(read_array(own, grid).size for grid in grids)
        for name in self._others:
            with suppress(ValueError):
                other = pick_view(fields, name)
                size = sum(read_array(other, grid).size for grid in grids)
                self._lengths[f"--view {name}"].append(rest + size)
        if self._smaller:
            with suppress(ValueError, TypeError, KeyError, ZeroDivisionError, SampleError):
                size = sum(self._smaller_size(own, grid) for grid in grids)
                self._lengths[f"tokens from `run --view {SMALLER_VIEW}`"].append(rest + size)

    def _smaller_size(self, fields: Mapping[str, bytes], grid: str) -> int:
        assert self._smaller
        geometry = read_geometry(fields, grid)
        patch = geometry["processed_size"][0] // read_array(fields, grid).shape[1]
        width, height = self._smaller.geometry(
            tuple(geometry["original_size"]), patch
        ).processed_size
        return width * height // patch**2

    def counts(self, samples: Sequence[LaidOutSample]) -> Counter[str]:
        counts: Counter[str] = Counter()

        def add(choice: str, tokens: int, positions: int) -> None:
            counts.update({_TOKENS + choice: tokens, _PADDING + choice: positions - tokens})

        tokens = sum(sample.length for sample in samples)
        for length in (int(self._length * factor) for factor in LENGTH_FACTORS):
            if self._length < length <= MAX_LENGTH:
                add(f"--length {length}", tokens, length * len(group_samples(samples, length)))
        for choice, lengths in self._lengths.items():
            # A view in which a sample no longer fits is charged a sequence of padding for it.
            fitting = [length for length in lengths if length <= self._length]
            sequences = len(fill_bins(fitting, self._length)) + len(lengths) - len(fitting)
            add(choice, sum(fitting), self._length * sequences)
        return counts


def padding_advice(counts: Mapping[str, int], share: float) -> dict[str, float]:
    """The best length and the best view that would cut a third of the padding, with its share."""
    if share < WORTH_ADVICE:
        return {}
    shares = {}
    for key, padding in counts.items():
        if key.startswith(_PADDING):
            choice = key.removeprefix(_PADDING)
            shares[choice] = padding / (padding + counts.get(_TOKENS + choice, 0) or 1)
    better = sorted((c for c in shares if shares[c] <= share * 2 / 3), key=shares.__getitem__)
    lengths = [choice for choice in better if choice.startswith("--length")]
    # A longer sequence costs the trainer memory, so the shortest that is good enough wins.
    enough = [choice for choice in lengths if shares[choice] < WORTH_ADVICE] or lengths[:1]
    best = sorted(enough, key=lambda choice: int(choice.split()[1]))[:1]
    best += [choice for choice in better if choice not in lengths][:1]
    return {choice: shares[choice] for choice in best}
