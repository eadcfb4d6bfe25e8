"""2,000 drawn actions of an operator: no sample is lost or doubled, and none is encoded twice."""

import os

import pytest

import pipeline
from tests.support.slips import Operator

SEEDS, ACTIONS = range(int(os.getenv("SHARDTOK_OPERATOR_SEEDS", "20"))), 100


@pytest.mark.parametrize("seed", SEEDS)
def test_no_sequence_of_slips_loses_doubles_or_encodes_again(
    seed, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # No power is cut here.
    operator = Operator(tmp_path, tiny_model, seed)
    try:
        for _ in range(ACTIONS):
            operator.act()
        operator.prune()
        assert pipeline.verify(operator.out).faults == []
    except BaseException as error:
        error.add_note(f"after {operator.log}")
        raise
