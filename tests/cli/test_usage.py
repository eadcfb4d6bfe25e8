import pytest

from tests.support import interface
from tests.support.commands import shardtok_here

URLS = [
    "s3://key:SECRET@bucket/a.tar",
    "https://user:SECRET@example.invalid/a b.tar",
    "https://example.invalid/a b.tar?note=it's\\ here&signature=SECRET",
]


@pytest.mark.parametrize("command", interface.commands())
def test_every_command_takes_a_short_help_flag(command):
    done = shardtok_here(*command.split()[1:], "-h")
    assert (done.returncode, done.stdout.startswith(f"Usage: {command} ")) == (0, True)


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize(
    "line",
    [
        "{}",
        "status out {}",
        "run job.yaml {} {}",
        "run {}",
        "run --inptu={}",
        "--inptu={}",
        "clip {}",
        "clip export --model m --to t --weights {}",
        "clip export --model m --to t --weights={}",
        "clip export --model m --to t {}",
    ],
)
def test_a_usage_error_does_not_echo_a_secret(line, url):
    done = shardtok_here(*(word.format(url) for word in line.split()))
    assert (done.returncode, "rror: " in done.stderr) == (2, True)
    assert "SECRET" not in done.stderr + done.stdout


@pytest.mark.parametrize("command", ["run", "plan"])
@pytest.mark.parametrize("names", [2, 4])
def test_a_glob_that_the_shell_expanded_is_told_to_be_quoted(command, names, corpus, out):
    done = shardtok_here(command, "--input", *sorted(corpus.iterdir())[:names], "--output", out)
    assert (done.returncode, "put it in quotes" in done.stderr, out.exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("line", "right"),
    [
        ("select tokens --output train", "--to"),
        ("export tokens --output=files", "--to"),
        ("run --input images --to tokens", "--output"),
        ("ingest photos --to shards", "--output"),
    ],
)
def test_another_commands_flag_for_the_destination_is_told_the_right_one(line, right):
    done = shardtok_here(*line.split())
    assert (done.returncode, f"write with {right}." in done.stderr) == (2, True)
