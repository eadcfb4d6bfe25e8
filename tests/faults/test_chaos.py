"""`make chaos` is too long for the suite, so this keeps its device in step with the command."""

from benchmarks.chaos_device import CONDITION, REAL_MODEL, spoilable_device
from tests.support.commands import shardtok_here


def test_a_spoiled_device_gives_ids_that_the_probe_refuses(
    corpus, out, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv(CONDITION, str(condition := tmp_path / "gpu"))
    monkeypatch.setenv(REAL_MODEL, "1")
    run = "run", "--input", corpus, "--output", out, "--model", tiny_model, "--executor=inline"
    with spoilable_device():
        assert shardtok_here(*run, "--limit=1").returncode == 0
        condition.write_text("wrong")
        refused = shardtok_here(*run)
    assert (refused.returncode, "probe disagrees" in refused.stderr) == (2, True)
