import pytest

from pipeline.errors import SampleError
from pipeline.shards.fields import MAX_JSON_DEPTH, decode_field, find_caption, find_captions


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_job_and_both_loaders_read_a_caption_alike(encoding):
    fields = {"txt": "un café".encode(encoding)}
    assert find_caption(fields) == decode_field("txt", fields["txt"]) == "un café"
    assert find_captions(fields, ["txt"]) == ["un café"]


@pytest.mark.parametrize(
    ("fields", "caption"),
    [
        ({"TXT": b" a cat\n", "json": b'{"caption": "a dog"}'}, "a cat"),
        ({"txt": b" ", "json": b'{"caption": "a dog"}'}, None),
        ({"json": b'{"caption": 3}'}, None),
        ({"json": b"{"}, None),
    ],
)
def test_the_first_caption_field_that_exists_is_the_caption(fields, caption):
    assert find_caption(fields) == caption


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"txt": "un café".encode("cp1252")}, "txt"),
        ({"json": b'{"caption": "a dog \\ud83d"}'}, "json.caption"),
    ],
)
def test_a_caption_that_is_not_unicode_is_never_repaired(fields, field):
    with pytest.raises(SampleError) as caught:
        find_caption(fields)
    assert (caught.value.reason, caught.value.field) == ("not_text", field)
    assert find_captions(fields, [field]) == []


def test_a_field_that_is_not_unicode_stays_bytes():
    assert decode_field("txt", b"caf\xe9") == b"caf\xe9"


def test_a_field_is_found_in_any_case():
    assert find_captions({"TXT": b"a cat\na dog"}, ["txt"], split_lines=True) == ["a cat", "a dog"]


@pytest.mark.parametrize("depth", [MAX_JSON_DEPTH, MAX_JSON_DEPTH + 1, 100_000])
def test_json_past_the_limit_on_depth_stays_bytes(depth):
    data = b"[" * depth + b'"[[{"' + b"]" * depth
    assert isinstance(decode_field("json", data), list if depth <= MAX_JSON_DEPTH else bytes)
