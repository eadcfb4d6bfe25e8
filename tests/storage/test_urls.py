import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import ShardtokError, UsageError
from pipeline.storage import Storage, basename, below, normalize, parent, redact
from tests.support.commands import free_ports

URLS = {
    "https://host/a.tar?X-Amz-Signature=f00d": "https://host/a.tar",
    "https://host/my set/a 1.tar?X-Amz-Signature=f00d": "https://host/my set/a 1.tar",
    "https://host/a.tar?name=a b.tar&sig=f0/0d": "https://host/a.tar",
    "https://host/a.tar?filename*=UTF-8''a.tar&Signature=f00d": "https://host/a.tar",
    "HTTPS://host/a.tar?f00d": "HTTPS://host/a.tar",
    "https://host?to=me@example.com&sig=f00d": "https://host",
    "https://f00d@host/a.tar": "https://host/a.tar",
    "https://me:f0@0d@host:8443/a@2x.tar": "https://host:8443/a@2x.tar",
    "https://me:f0/0d?@host/a.tar": "https://host/a.tar",
    "s3://key:f00d@bucket/a.tar": "s3://bucket/a.tar",
    "s3://key:12/f0+0d@bucket/a@2x.tar": "s3://bucket/a@2x.tar",
    "ftp://u:p@host/a": "ftp://host/a",
    "simplecache::https://host/a.tar?sig=f00d": "simplecache::https://host/a.tar",
    "zip://a.tar::https://host/a b.zip?sig=f00d": "zip://a.tar::https://host/a b.zip",
}
PLAIN = [
    "/data/a?b@c.tar",
    "s3://bucket/week?/a:b@c.tar",
    "hf://org@main/a",
    "hf://datasets/org/name@refs/pr/1/a.tar",
    "abfs://container@account.dfs.core.windows.net/a.tar",
    "http://127.0.0.1:9000/a@2x.tar",
    "http://[::1]:9000/a@2x.tar",
]


@pytest.mark.parametrize(("url", "clean"), [*URLS.items(), *zip(PLAIN, PLAIN, strict=True)])
def test_a_url_loses_its_secrets_and_nothing_else(url, clean):
    assert redact(url) == redact(clean) == clean
    for message in ("cannot read {}: it is gone. Why?", "403, url='{}'", "extra argument ({})"):
        assert redact(message.format(url)) == message.format(clean)


def test_each_url_of_a_message_is_redacted():
    assert redact("from " + " to ".join(URLS)) == "from " + " to ".join(URLS.values())


def test_a_shards_name_holds_no_secret():
    url = normalize(" https://me:two words@host/my set/a 1.tar?sig=f0/0d/")
    assert url == "https://me:two words@host/my set/a 1.tar?sig=f0/0d/"
    assert (basename(url), below("https://host", url)) == ("a 1.tar", "my set/a 1.tar")
    assert parent(url) == "https://me:two words@host/my set"


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://me:hunter2@127.0.0.1:{}/a b.tar?sig=f00d", r"read http://127.0.0.1:\d+/a b.tar"),
        ("s3://key:hunter2/f00d@bucket/a.tar", "s3://bucket/a.tar has keys in its URL"),
        ("unknown://key:hunter2@bucket/a.tar", "cannot open unknown://bucket/a.tar"),
    ],
)
def test_an_error_holds_no_secret(url, words):
    with pytest.raises(ShardtokError, match=words) as caught:
        Storage(patience=0).stat(url.format(*free_ports(1)))
    assert "hunter2" not in str(caught.value)
    assert "f00d" not in str(caught.value)


def test_urls_have_one_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert normalize("a/../b/") == normalize(f"file://{tmp_path}/b") == f"{tmp_path}/b"
    assert normalize("s3a://bucket/a/") == "s3://bucket/a"
    assert (parent("s3://bucket/a"), parent("s3://bucket")) == ("s3://bucket", "s3://")
    assert below("s3://bucket/a", "s3://bucket/ab/c") is None
    assert below("s3://", "s3://bucket/c") == "bucket/c"
    assert redact("hf://org@main/a and ftp://u:p@host/a") == "hf://org@main/a and ftp://host/a"
    with pytest.raises(UsageError, match="run a shell"):
        normalize("pipe:curl example")


@given(st.lists(st.sampled_from(["http://", "s3://", "\u017f3://", "a", " ", "\n", *"/:@?=&'.["])))
def test_any_text_is_redacted_by_leaving_characters_out(pieces):
    characters = iter(text := "".join(pieces))
    assert all(each in characters for each in redact(text))
