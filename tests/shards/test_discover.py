"""Every form of --input finds its shards and no others, on disk and on S3."""

import functools
import http.server
import threading
import uuid

import pytest

from pipeline.errors import UsageError
from pipeline.shards.discover import find_inputs
from pipeline.shards.naming import name_shards
from pipeline.storage import Storage
from tests.support.s3 import new_bucket

TOP = ["00000.tar", "00001.tar", "00002.tar"]
WEEK1 = ["week1/a.tar.gz", "week1/b.TGZ", "week1/deep/c.tar.zst"]
WEEK2 = ["week2/a.tar.bz2", "week2/b.tar.xz"]
OTHERS = ["00000.parquet", "._00000.tar", "00003.tar.part", "week1/notes.md"]
OUR_OUTPUT = ["tokens/00000.tar", "tokens/_meta/dataset.json"]


def fill(folder, names):
    for name in names:
        Storage().put(f"{folder}/{name}", b"data")
    return folder


def find(*specs):
    return find_inputs([str(spec) for spec in specs], Storage())


def sources(inputs, root=None):
    return [shard.source for shard in name_shards(inputs.files, root or inputs.root)]


@pytest.fixture(scope="module", params=["disk", "s3"])
def store(request, tmp_path_factory):
    if request.param == "s3":
        return new_bucket(request.getfixturevalue("s3_endpoint"))
    return str(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def tree(store):
    fill(f"{store}/corpus-old", TOP)
    return fill(f"{store}/corpus", TOP + WEEK1 + WEEK2 + OTHERS + OUR_OUTPUT)


@pytest.fixture
def folder(store):
    return f"{store}/{uuid.uuid4().hex}"


@pytest.mark.parametrize(
    ("specs", "root", "found"),
    [
        ([""], "", TOP + WEEK1 + WEEK2),
        (["/"], "", TOP + WEEK1 + WEEK2),
        (["/week1"], "/week1", WEEK1),
        (["/week1/a.tar.gz"], "/week1", WEEK1[:1]),
        (["/*.tar"], "", TOP),
        (["/0000[02].tar"], "", TOP[::2]),
        (["/*"], "", TOP + WEEK1 + WEEK2),
        (["/week?"], "", WEEK1 + WEEK2),
        (["/week*/a.*"], "", [WEEK1[0], WEEK2[0]]),
        (["/**/*.tar.zst"], "", WEEK1[2:]),
        (["/**/*.tar"], "", TOP),
        (["/{00000..00001}.tar"], "", TOP[:2]),
        (["/{00001..00001}.tar"], "", TOP[1:2]),
        (["/week{1..1}/a.tar.gz"], "", WEEK1[:1]),
        (["/week{1,2}"], "", WEEK1 + WEEK2),
        (["/week{1,2}/b.*"], "", [WEEK1[1], WEEK2[1]]),
        (["/week1/deep", "/week2"], "", WEEK1[2:] + WEEK2),
        (["/*.tar", "/00001.tar"], "", TOP),
    ],
)
def test_each_form_gives_its_shards_and_its_root(tree, specs, root, found):
    inputs = find(*(tree + spec for spec in specs))
    assert (inputs.root, sources(inputs, tree)) == (tree + root, found)
    assert not inputs.missing and not inputs.unfinished
    assert all(file == Storage().stat(file.url) for file in inputs.files)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_holds_urls_ranges_and_paths_from_its_own_folder(folder, encoding):
    fill(folder, ["a/0.tar", "a/1.tar", "a/2.tar", "a/b/é 1.tar", "a/unlisted.tar"])
    lines = ["# week 1", f" {folder}/a/0.tar ", "", "a/{1..3}.tar", "a/b/é 1.tar", "a/1.tar"]
    Storage().put(f"{folder}/list.txt", "\r\n".join(lines).encode(encoding))
    inputs = find(f"{folder}/list.txt")
    assert (inputs.root, sources(inputs)) == (
        f"{folder}/a",
        ["0.tar", "1.tar", "2.tar", "b/é 1.tar"],
    )
    assert inputs.missing == [f"{folder}/a/3.tar"]


@pytest.mark.parametrize(
    ("spec", "missing"), [("{00002..00003}.tar", "00003.tar"), ("week{2,3}", "week3")]
)
def test_what_a_range_names_and_is_not_there_is_reported(tree, spec, missing):
    assert find(f"{tree}/{spec}").missing == [f"{tree}/{missing}"]


def test_a_real_name_wins_over_a_pattern(folder):
    name = fill(f"{folder}/photos [2024] {{a,b}}", ["0.tar"])
    Storage().put(f"{name}/list.txt", b"0.tar")
    for spec in ("", "/0.tar", "/list.txt"):
        assert [file.url for file in find(name + spec).files] == [f"{name}/0.tar"]


@pytest.mark.parametrize("spec", ["", "/**/*.tar", "/{a,b}/0000{0,1}.tar"])
def test_a_tar_without_its_stats_is_left_until_img2dataset_has_finished_it(folder, spec):
    fill(folder, ["a/00000.tar", "a/00000_stats.json", "a/00001.tar", "b/00000.tar"])
    inputs = find(folder + spec)
    assert sources(inputs) == ["a/00000.tar", "b/00000.tar"]
    assert inputs.unfinished == [f"{folder}/a/00001.tar"]
    fill(folder, ["a/00001_stats.json"])
    assert sources(find(folder + spec)) == ["a/00000.tar", "a/00001.tar", "b/00000.tar"]


def test_other_peoples_statistics_hold_no_shard_back(folder):
    assert sources(find(fill(folder, ["0.tar", "corpus_stats.json"]))) == ["0.tar"]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("/absent", "matches no shard"),
        ("/00009.tar", "matches no shard"),
        ("/*.zip", "matches no shard"),
        ("/{00007..00009}.tar", "matches no shard"),
        ("/{00000..00002.tar", "brace"),
    ],
)
def test_an_input_without_shards_is_refused_even_beside_a_good_one(tree, spec, cause):
    with pytest.raises(UsageError, match=cause):
        find(tree, tree + spec)


def test_an_absent_bucket_is_a_usage_error(s3_endpoint):
    with pytest.raises(UsageError, match="s3://no-such-bucket"):
        find("s3://no-such-bucket/corpus")


@pytest.mark.parametrize("prefix", ["pipe:", " PIPE: "])
def test_pipe_urls_are_refused_also_in_a_list(tmp_path, prefix):
    url = f"{prefix}touch {tmp_path}/ran"
    (tmp_path / "list.txt").write_text(url)
    for spec in (url, tmp_path / "list.txt"):
        with pytest.raises(UsageError, match="run a shell"):
            find(spec)
    assert not (tmp_path / "ran").exists()


def test_a_folder_has_one_root_however_it_is_spelled(tmp_path, monkeypatch):
    corpus = fill(tmp_path / "corpus", ["0.tar"])
    monkeypatch.chdir(corpus)
    monkeypatch.setenv("HOME", str(tmp_path))
    for spec in (".", "../corpus/", "~/corpus", f"file://{corpus}", "0.tar", "*.tar"):
        assert find(spec) == find(corpus)


@pytest.fixture
def web(tmp_path):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    handler = functools.partial(Quiet, directory=fill(tmp_path, ["a/0.tar", "a/1.tar"]))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_signed_web_urls_are_named_without_their_signatures(web, tmp_path):
    inputs = find(f"{web}/a/{{0..2}}.tar?signature=a/b")
    assert (inputs.root, sources(inputs)) == (f"{web}/a", ["0.tar", "1.tar"])
    assert Storage().read(inputs.files[0].url) == b"data"
    assert len(inputs.missing) == 1
    (tmp_path / "list.txt").write_text("a/1.tar")
    assert [file.url for file in find(f"{web}/list.txt?signature=a/b").files] == [f"{web}/a/1.tar"]


def test_urls_that_differ_only_in_their_query_are_refused(web, tmp_path):
    urls = [f"{web}/a/0.tar?part={number}" for number in (1, 2)]
    (tmp_path / "list.txt").write_text("\n".join(urls))
    for specs in (urls, [tmp_path / "list.txt"]):
        with pytest.raises(UsageError, match=r"a/0\.tar but for their query"):
            find(*specs)


def test_a_range_with_too_many_digits_is_refused_before_it_is_written_out(tmp_path):
    with pytest.raises(UsageError, match="range of over 10,000,000 names"):
        find_inputs([f"{tmp_path}/{{00000..99999999999}}.tar"], Storage())
