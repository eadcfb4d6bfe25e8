import pytest

from pipeline.shards.fields import decode_field, find_caption, find_captions


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_job_and_both_loaders_read_a_caption_alike(encoding):
    fields = {"txt": "un café".encode(encoding)}
    assert find_caption(fields) == decode_field("txt", fields["txt"]) == "un café"
    assert find_captions(fields, ["txt"]) == ["un café"]


@pytest.mark.parametrize(
    ("fields", "caption"),
    [
        ({"TXT": b" a cat\n", "json": b'{"caption": "a dog"}'}, "a cat"),
        ({"json": b'{"caption": "a dog \\ud83d"}'}, "a dog ?"),
        ({"txt": b" ", "json": b'{"caption": "a dog"}'}, None),
        ({"json": b'{"caption": 3}'}, None),
        ({"json": b"{"}, None),
    ],
)
def test_the_first_caption_field_that_exists_is_the_caption(fields, caption):
    assert find_caption(fields) == caption
