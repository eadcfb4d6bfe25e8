from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.derive.pack.sequences import fill_bins
from pipeline.images.views import parse_views


@given(st.lists(st.integers(1, 50), max_size=60))
def test_every_sample_lies_in_one_bin_that_holds_it(lengths):
    bins = fill_bins(lengths, 50)
    assert sorted(index for each in bins for index in each) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in each) <= 50 for each in bins)


@pytest.mark.parametrize("seed", range(10))
def test_mixed_sizes_leave_under_two_percent_of_padding(seed):
    lengths = np.random.default_rng(seed).integers(64, 2501, 2000).tolist()
    assert 1 - sum(lengths) / (len(fill_bins(lengths, 8192)) * 8192) < 0.02


PHOTOGRAPHS = [(4000, 3000), (3000, 4000), (6000, 4000), (4000, 6000), (3840, 2160), (3000, 3000)]


def photographs(view):
    """Each with its five marks and a caption of 5 to 40 tokens."""
    (view,), generator = parse_views([view]), np.random.default_rng(0)
    tokens = [np.prod(view.geometry(size, 16).processed_size) // 256 for size in PHOTOGRAPHS]
    return generator.choice(tokens, 2000) + 5 + generator.integers(5, 41, 2000)


@pytest.mark.parametrize(
    ("row", "lengths"),
    [
        ("64 to 2,500 tokens, evenly spread", np.random.default_rng(0).integers(64, 2501, 2000)),
        ("large photographs under `native:800`", photographs("native:800")),
        ("the same under `bucket:512`", photographs("bucket:512")),
    ],
)
def test_the_manual_gives_the_true_padding(row, lengths):
    shares = [1 - lengths.sum() / (len(fill_bins(lengths, n)) * n) for n in (8192, 16384)]
    manual = (Path(__file__).parents[3] / "docs/packing.md").read_text()
    assert f"| {row} | {shares[0]:.1%} | {shares[1]:.1%} |" in manual
