import pytest

from pipeline.cli.summary import summary_lines
from pipeline.output import advice
from pipeline.output.advice import device_advice

H100 = {"device": "NVIDIA H100", "threads": 16, "decode_threads": 16}


def totals(cores, **seconds):
    stages = {"active": 100, "device": 50, **seconds}
    return {"cpu_seconds": 100 * cores} | {f"seconds:{k}": v for k, v in stages.items()}


@pytest.mark.parametrize(
    ("measured", "change"),
    [
        (totals(15, decode=1550), "--cpus-per-worker"),
        (totals(3, decode=1550), "--gpus-per-worker 0.5"),
        (totals(1.2, decode=100), "--gpus-per-worker 0.5"),
        (totals(2, decode=150, storage=180), "the bucket's region"),
        (totals(2, decode=150, write=180), "TMPDIR"),
        (totals(15, decode=150, clip_beside=99), "OpenVINO"),
    ],
)
def test_the_advice_names_what_the_device_waited_for(measured, change):
    assert change in device_advice(measured, H100)


def test_a_busy_device_or_a_short_run_gets_no_advice():
    assert device_advice(totals(15, decode=1550, device=95), H100) is None
    assert device_advice(totals(15, decode=50, active=5, device=1), H100) is None


def test_a_run_whose_device_waits_says_so_in_its_summary(job, monkeypatch):
    monkeypatch.setattr(advice, "TELLING_SECONDS", 0)
    summary = job()
    assert summary.as_json()["run"]["advice"].startswith("The device waited for")
    assert any(line.endswith(summary.advice) for line in summary_lines(summary))
    assert job().advice is None
