"""A job file reads the same however it was saved, or the error names the cause."""

import pytest

from pipeline.cli.options import load_job
from pipeline.errors import UsageError
from pipeline.job.options import Job

CLEAN = """\
# Every week
input:
  - s3://corpus/été/{00000..00999}.tar
output: s3://corpus/tokens
view: [bucket:512]
drop: [json]
workers: "1:8"
max_skipped: 0.001
keep_images: true
"""
EXPECTED = Job(
    input="s3://corpus/été/{00000..00999}.tar",
    output="s3://corpus/tokens",
    view="bucket:512",
    drop="json",
    workers="1:8",
    max_skipped=0.001,
    keep_images=True,
)


@pytest.fixture
def load(tmp_path):
    def load(content, **flags):
        path = tmp_path / "job.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_job(str(path), flags)

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "  \n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_endings_do_not_matter(load, encoding, newline):
    assert load(CLEAN.replace("\n", newline).encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("clean", "other"),
    [
        ("input:\n  -", "input:"),
        ("[bucket:512]", "bucket:512"),
        ("[json]", "json"),
        ('"1:8"', "1:8"),
        ("0.001", "1e-3"),
        ("0.001", '"0.001"'),
        ("true", "Yes"),
        ("# Every week", "---\nlimit:"),
    ],
)
def test_other_spellings_mean_the_same(load, clean, other):
    assert clean in CLEAN
    assert load(CLEAN.replace(clean, other)) == EXPECTED


@pytest.mark.parametrize("name", ["00010", "2026-01-31", "1_000", "1.10", "12:30", "0x10", "no"])
def test_a_name_that_looks_like_a_number_or_a_switch_stays_as_written(load, name):
    job = load(f"input: {name}\noutput: {name}\nclip: m\nclip_labels: [{name}]")
    assert (job.input, job.output, job.clip_labels) == ((name,), name, (name,))


def test_a_flag_wins_and_replaces_a_whole_list(load):
    job = load(CLEAN, view=["native"], keep_images=False, workers=None, drop=[])
    assert job == EXPECTED.model_copy(update={"view": ("native",), "keep_images": False})


def test_storage_options_keep_their_types(load):
    options = "{anon: false, key: 00123, config_kwargs: {read_timeout: 60, delay: 0.5}}"
    assert load(f"{CLEAN}storage_options:\n  input: {options}").storage_options == {
        "input": {
            "anon": False,
            "key": "00123",
            "config_kwargs": {"read_timeout": 60, "delay": 0.5},
        }
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "max-skiped: 0", "Did you mean 'max_skipped'"),
        (CLEAN + "output: elsewhere", "line 10: output is given twice"),
        (CLEAN + "retries: no", "--retries is 'no'"),
        (CLEAN + "exclude: *.tar", "line 10.*in quotes"),
        (CLEAN.replace("  -", "\t-"), "line 3.*Indent with spaces"),
        (CLEAN + "---\n" + CLEAN, "line 10"),
        (CLEAN + "model: !!python/object/apply:os.getcwd []", "line 10"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        ("input: {00000..00009}.tar", "in quotes"),
        ("input: a", "--output is required"),
        ("input=a", "key: value"),
        ("", "key: value"),
    ],
)
def test_a_faulty_file_gets_its_cause(load, content, cause):
    with pytest.raises(UsageError, match=cause):
        load(content)


def test_an_absent_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.yaml: it does not exist"):
        load_job(str(tmp_path / "absent.yaml"), {})


@pytest.mark.parametrize(
    "options",
    [
        "{secret: hunter2}",
        "hunter2",
        "{input: {secret: 'hunter2}}",
        "{input: {secret: *hunter2 }}",
        "{input: {secret: !hunter2 }}",
    ],
)
def test_an_error_never_quotes_a_secret(load, options):
    with pytest.raises(UsageError) as caught:
        load(f"{CLEAN}storage_options: {options}")
    assert "hunter2" not in str(caught.value)


def alias_bomb(opening, closing):
    levels = [f"- &a{n + 1} {opening}{', '.join([f'*a{n}'] * 9)}{closing}" for n in range(12)]
    return "\n".join(["drop:", "- &a0 {x: y}", *levels])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (alias_bomb("[", "]"), "aliases that add over 1,000,000"),
        (alias_bomb("{<<: [", "]}"), "aliases that add over 1,000,000"),
        ("drop: &a [*a]", "nested more than 32"),
        ("drop: " + "[" * 100_000, "nested more than 32"),
        ("#" * 16_000_001, "larger than 16 MB"),
    ],
    ids=["aliases", "merges", "circle", "depth", "size"],
)
def test_a_file_past_a_limit_is_refused_before_it_is_expanded(load, content, cause):
    with pytest.raises(UsageError, match=cause):
        load(content)


def test_ordinary_aliases_work(load):
    job = load(CLEAN + "storage_options:\n  input: &both {anon: true}\n  output: *both\n")
    assert job.storage_options["output"] == {"anon": True}


def test_a_key_of_very_many_digits_stays_text(load):
    job = load(f"{CLEAN}storage_options:\n  input: {{key: {'1' * 5000}}}")
    assert job.storage_options["input"] == {"key": "1" * 5000}
