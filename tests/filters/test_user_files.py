"""Lists and join tables as people save them."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import UsageError
from pipeline.filters.candidate import Candidate
from pipeline.filters.join import Join
from pipeline.filters.user_files import UserFile
from pipeline.output.layout import Output

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        if isinstance(content, dict):
            pq.write_table(pa.table(content), tmp_path / name)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return UserFile.find("--list", str(tmp_path / name), Output.at(str(tmp_path / "out")))

    return save


@pytest.mark.parametrize(
    ("name", "content", "by", "entries"),
    [
        ("a.csv", "url\nh/1\nh/w_1,h_2\nh/x;y\n", "json.url", ["h/1", "h/w_1,h_2", "h/x;y"]),
        ("a.csv", "txt\n'a cat'\na dog, asleep\n", "txt", ["'a cat'", "a dog, asleep"]),
        ("a.csv", "Takedowns, March\n\nwhy;Key\r\na;01\n;\nb;02\n", "key", ["01", "02"]),
        ("a.csv", "01\nkey\n02\n", "key", ["01", "key", "02"]),
        ("a.csv", "key\twhy\r\n01\ta\r\n".encode("utf-16"), "key", ["01"]),
        ("a.csv", "shard,key\na.tar,01\n7,02\n", "key", ["a.tar:01", "02"]),
        ("a.parquet", {"shard": ["a.tar"], "key": ["01"], "n": [1]}, "key", ["a.tar:01"]),
        ("a.parquet", {"sha256": [b"\xab" * 32]}, "sha256", ["ab" * 32]),
        ("a.txt", "AB" * 32 + "  cat.jpg\n", "sha256", ["ab" * 32]),
        ("a.txt.gz", gzip.compress(b"01\n02\n", mtime=0), "key", ["01", "02"]),
        ("a.jsonl", '{"key": "10:00"}\n\n{"key": 2}\n', "key", ["10:00", "2"]),
        ("a.json", '[\n"01",\n"02"]', "key", ["01", "02"]),
    ],
)
def test_a_list_gives_every_entry_as_it_was_written(saved, name, content, by, entries):
    assert list(saved(name, content).entries(by)) == entries


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "key,why\n01,a\n02,b,c\n", "more cells on line 3"),
        ("a.csv", 'key,why\n01,"a\n02,b\n', "from line 2"),
        ("a.csv", "id;why\n01;a\n", "no column key, but id, why"),
        ("a.csv", "key,why\n01,é\n".encode("cp1252"), "Save it as UTF-8"),
        ("a.jsonl", '{"key": "01"}\n{"key": \n', "from line 2"),
        ("a.parquet", "01\n", "cannot be read"),
        ("a.txt.gz", "01\n", "cannot be read"),
    ],
)
def test_a_list_that_could_lose_an_entry_is_refused(saved, name, content, message):
    with pytest.raises(UsageError, match=message):
        list(saved(name, content).entries("key"))


@pytest.mark.parametrize(
    ("name", "content", "caption", "values"),
    [
        ("a.csv", "key,txt\n01,'a cat'\n02,'a dog'\n", "'a cat'", {}),
        ("a.tsv", 'key\ttxt\n01\t"Hi\n02\tnail of 5"\n', '"Hi', {}),
        ("a.tsv", 'key\ttxt\n01\t"a ""b""\nc"\n', 'a "b"\nc', {}),
        (
            "a.csv",
            "key,txt,zip,title,score,ok\n01,,007,1984,0.5,True\n02,b,1,Emma,,False\n",
            "old",
            {"zip": "007", "title": "1984", "score": 0.5, "ok": True},
        ),
        (
            "a.jsonl",
            '{"key": "01", "txt": "2020-01-02T10:00Z", "n": 1}\n{"key": 2, "n": 0.5, "m": 1}\n',
            "2020-01-02T10:00Z",
            {"n": 1},
        ),
        ("a.parquet", {"key": ["01"], "txt": ["é".encode()]}, "é", {}),
        ("a.parquet", {"key": ["01"], "TXT": [["a", "b"]]}, "a\nb", {}),
    ],
)
def test_a_join_keeps_its_values_as_they_were_written(saved, out, name, content, caption, values):
    sample = Candidate("a.tar", "01", {"txt": b"old", "json": b"{}"}, lambda name: ())
    assert Join.open(saved(name, content), "key", Output.at(str(out))).apply(sample)
    assert sample.fields == {"txt": caption.encode(), "json": json.dumps(values).encode()}
