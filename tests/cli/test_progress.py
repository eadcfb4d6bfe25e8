from pipeline.cli import printing
from pipeline.execution import driver
from tests.support.commands import shardtok_here, wait_until


def test_a_log_says_what_a_slow_step_waits_for(corpus, out, tiny_model, monkeypatch):
    lines, take_listings = [], driver.take_listings
    monkeypatch.setattr(printing, "LOG_LINE_SECONDS", 0.01)
    monkeypatch.setattr(printing.log, "info", lambda text, *values: lines.append(text % values))

    def slow_listing(task):
        wait_until(lambda: "Tokenizing: waiting for the listing of the output" in lines, 10)
        return take_listings(task)

    monkeypatch.setattr(driver, "take_listings", slow_listing)
    flags = "--input", corpus / "00000.tar", "--output", out, "--model", tiny_model
    assert shardtok_here("run", *flags, "--executor", "inline").returncode == 0
