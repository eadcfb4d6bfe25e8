"""Each input gets a name of its own, inside the output."""

import pytest

from pipeline.errors import UsageError
from pipeline.shards.naming import name_shards
from pipeline.storage import Entry

ROOT = "s3://bucket/corpus"


def names(*sources, exclude=(), root=ROOT):
    files = [Entry(f"{root}/{source}", 1, "1") for source in sources]
    return [shard.name for shard in name_shards(files, root, exclude)]


def test_a_shard_keeps_its_path_and_ends_in_tar():
    sources = "0.tar", "v1.2/0.TAR.GZ", "a.b.tgz", "c.tar.zst", "no-suffix"
    assert names(*sources) == ["0.tar", "v1.2/0.tar", "a.b.tar", "c.tar", "no-suffix.tar"]


@pytest.mark.parametrize(
    "pair", [("a.tar", "a.tar.gz"), ("x/a.tgz", "x/a.tar.xz"), ("a.tgz", "a.tar/0.tar")]
)
def test_inputs_that_would_share_a_name_are_refused_by_name_until_one_is_excluded(pair):
    with pytest.raises(UsageError) as caught:
        names(*pair)
    assert all(source in str(caught.value) for source in pair)
    assert len(names(*pair, exclude=[pair[1]])) == 1


@pytest.mark.parametrize(
    "source", ["../0.tar", "a/../../0.tar", "/etc/0.tar", "a//0.tar", "./0.tar", "_meta/0.tar"]
)
def test_no_key_of_a_bucket_names_a_place_outside_the_shards(source):
    with pytest.raises(UsageError, match="no safe place"):
        names(source)


def test_an_input_beside_the_root_is_refused():
    with pytest.raises(UsageError, match="--input-moved"):
        name_shards([Entry(f"{ROOT}-2/0.tar", 1, "1")], ROOT)


def test_exclude_takes_globs_of_names_or_of_sources():
    sources = "a/0.tgz", "a/1.tgz", "b/0.tar", "[x].tar", "kept.tar"
    assert names(*sources, exclude=["a/0.tar", "a/1.tgz", "b/*", "[x].tar"]) == ["kept.tar"]


def test_a_link_to_the_root_gives_the_same_names(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    for root, spelled in (("real", "link"), ("link", "real")):
        file = Entry(f"{tmp_path}/{spelled}/a/0.tar", 1, "1")
        assert name_shards([file], f"{tmp_path}/{root}")[0].name == "a/0.tar"
