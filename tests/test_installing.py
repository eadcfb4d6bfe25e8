"""An installed copy, with nothing of the checkout in reach. Its dependencies are borrowed."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import pipeline

ROOT = Path(__file__).parent.parent
OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=OUTSIDE, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "pipeline", folder / "pipeline", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(source):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    who = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*who, "commit", "--no-verify", "-m", "All"]):
        call("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(("package", "executor"), [(as_wheel, "ray"), (as_git_url, "inline")])
def test_an_installed_copy_runs_the_job(source, corpus, tiny_model, tmp_path, package, executor):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    call(home / "bin/python", "-m", "pip", "install", *flags, package(source), cwd=tmp_path)
    shutil.rmtree(source)
    where = call(
        home / "bin/python", "-c", "import pipeline; print(pipeline.__file__)", cwd=tmp_path
    )
    assert where.decode().startswith(str(site))
    script = "from pipeline.images.resize import resize_in_use; print(resize_in_use())"
    assert call(home / "bin/python", "-c", script, cwd=tmp_path).startswith(b"vector")

    options = "--input", corpus, "--output", "out", "--model", tiny_model, "--executor", executor
    summary = json.loads(call(home / "bin/shardtok", "run", *options, "--json", cwd=tmp_path))
    assert summary["samples"]["written"] == 24
    call(home / "bin/shardtok", "report", "out", "--html", "report.html", cwd=tmp_path)
    assert "<svg" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", pipeline.__all__)
def test_each_public_name_is_there_and_explains_itself(name):
    assert getattr(pipeline, name).__doc__
