"""Bytes give the text that was saved, or a cause. Nothing is replaced."""

import pytest

from pipeline.text import NotTextError, decode_text

TEXT = "a café\r\n一只小猫 🐈\u2028\ufffd"
UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("saved_as", UNICODE)
def test_unicode_is_read_with_or_without_a_byte_order_mark(saved_as, mark):
    assert decode_text((mark + TEXT).encode(saved_as)) == TEXT
    assert decode_text(mark.encode(saved_as)) == ""


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("一只小猫", "gbk"),  # these bytes are valid UTF-8 too
        ("一只小猫", "utf-16-le"),  # and these start like big-endian UTF-16
        ("café", "cp1252"),
    ],
)
def test_a_given_encoding_is_obeyed(text, encoding):
    assert decode_text(text.encode(encoding), encoding) == text


@pytest.mark.parametrize("given", ["cp1252", "utf-8", "utf-16-le"])
@pytest.mark.parametrize("saved_as", UNICODE)
def test_a_byte_order_mark_outranks_a_given_encoding(saved_as, given):
    assert decode_text(f"\ufeff{TEXT}".encode(saved_as), given) == TEXT


@pytest.mark.parametrize(
    ("data", "encoding", "cause"),
    [
        (b"caf\xe9", None, "is not valid UTF-8 on line 1"),
        (b"\xef\xbb\xbfa\nb\n\xe9", None, "is not valid UTF-8 on line 3"),
        ("上\nb".encode("utf-16")[:-1], None, "is not valid UTF-16 on line 2"),
        (b"half \xed\xa0\xbd", None, "is not valid UTF-8 on line 1"),
        (b"a\n\x81", "cp1252", "is not valid cp1252 on line 2"),
        ("café".encode(), "ascii", "is not valid ascii on line 1"),
    ],
)
def test_bytes_that_are_not_text_give_the_encoding_and_the_line(data, encoding, cause):
    with pytest.raises(NotTextError) as caught:
        decode_text(data, encoding)
    assert str(caught.value) == cause
