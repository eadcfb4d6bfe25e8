import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.training.packing.bins import fill_bins


@given(st.lists(st.integers(1, 50), max_size=60))
def test_every_sample_lies_in_one_bin_that_holds_it(lengths):
    bins = fill_bins(lengths, 50)
    assert sorted(index for each in bins for index in each) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in each) <= 50 for each in bins)


@pytest.mark.parametrize("seed", range(10))
def test_mixed_sizes_leave_under_two_percent_of_padding(seed):
    lengths = np.random.default_rng(seed).integers(64, 2501, 2000).tolist()
    assert 1 - sum(lengths) / (len(fill_bins(lengths, 8192)) * 8192) < 0.02
