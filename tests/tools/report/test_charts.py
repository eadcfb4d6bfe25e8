import numpy as np
import pytest

from pipeline.output.ledger import LedgerEntry
from pipeline.tools.report.codebook import usage_of
from pipeline.tools.report.scores import scores_of
from pipeline.tools.report.throughput import throughput


def tally(finished_at, wall, written):
    return LedgerEntry("", "", 0, "", 0, "", {"written": written}, {"wall": wall}, finished_at, "")


@pytest.mark.parametrize("gap", [20, 7 * 86400])
def test_overlapping_shards_add_up_and_the_gap_between_runs_is_cut_out(gap):
    found = throughput([tally(100, 100, 1000), tally(100, 50, 1000), tally(200 + gap, 100, 500)])
    assert (found.seconds, found.pauses, found.chart.marks) == (200, 1, [50])
    rates = [column.value for column in found.chart.columns]
    assert rates == pytest.approx([10] * 18 + [30] * 18 + [5] * 36)


def test_scores_show_what_a_threshold_would_drop():
    scores = scores_of({"-0.02": 5, "0.03": 20, "0.10": 25, "0.11": 50}, minimum=0.05)
    assert scores.thresholds == {-0.015: 0.05, 0.035: 0.25, 0.105: 0.5}
    assert sum(column.value for column in scores.chart.columns if column.muted) == 0.25
    assert scores_of({}, None) is None


@pytest.mark.parametrize(
    ("codes", "used", "each", "is_collapsed"),
    [
        (16384, 16384, 9, False),
        (16384, 300, 1, False),  # a small sample
        (16384, 100, 9000, True),
        (64, 1, 9000, True),
        (4, 4, 9000, False),
    ],
)
def test_collapse_is_judged_against_what_the_sample_could_show(codes, used, each, is_collapsed):
    usage = usage_of(np.r_[np.full(used, each), np.zeros(codes - used, int)])
    assert (usage.perplexity, usage.is_collapsed) == (pytest.approx(used), is_collapsed)
