"""A program written against release 0.1.0 keeps working. Never write its fixture again."""

import json
import re
import shutil
from pathlib import Path

import pytest

import pipeline
from tests.support import interface
from tests.support.commands import shardtok_here

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "interface-0.1.0.json").read_text())


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "work"))


def assert_same_calls_work(released, current):
    """Parameters keep their names, defaults and positions. New ones are optional."""
    for name, parameters in released.items():
        now = current[name]
        positional = [each for each in parameters if each[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert [each for each in parameters if each not in now] == [], name
        added = [each for each in now if each not in parameters and "VAR" not in each[1]]
        assert [each for each in added if each[2] is None] == [], name


def test_every_flag_is_still_there_with_its_default():
    current = interface.commands()
    for command, parameters in RELEASED["commands"].items():
        for name, facts in parameters.items():
            assert facts.items() <= current[command][name].items(), (command, name)


def test_every_public_signature_still_takes_the_same_calls():
    assert_same_calls_work(RELEASED["signatures"], interface.signatures())


def test_a_run_still_reports_the_same_attributes(workplace):
    reports = []
    job = pipeline.Job(input="ingested", output="new", model="model", executor="inline")
    summary = pipeline.run(job, reports.append)
    assert_same_calls_work(RELEASED["summary"], interface.members(type(summary)))
    assert_same_calls_work(RELEASED["progress"], interface.members(type(reports[0])))


def test_every_json_key_and_exit_status_is_still_there(workplace):
    for call, released in RELEASED["json"].items():
        if "--repair" in call:
            Path("output/index.json").unlink()
        done = shardtok_here(*call.split(), "--json")
        assert done.returncode == released["exit_status"], (call, done.stderr)
        assert set(released["keys"]) - set(interface.json_keys(done.stdout)) == set(), call


def test_type_checkers_see_every_public_name():
    stub = Path(pipeline.__file__).with_suffix(".pyi").read_text()
    assert sorted(re.findall(r" as (\w+)", stub)) == pipeline.__all__
