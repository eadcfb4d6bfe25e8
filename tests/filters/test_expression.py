import json
import pickle

import pytest

from pipeline.errors import UsageError
from pipeline.filters.candidate import Candidate
from pipeline.filters.expression import Where

FIELDS = {
    "txt": b"A red bus",
    "cls": b"7",
    "json": json.dumps({"p": 0.05, "lang": "en", "none": None, "tags": ["a"], "a-b": 1}).encode(),
}


def holds(text, widths=(600,)):
    columns = {"width": widths, "height": [400] * len(widths)}
    sample = Candidate("s.tar", "0041", FIELDS, columns.__getitem__)
    return pickle.loads(pickle.dumps(Where(text)))(sample) is None


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("json.p < 0.1 and (json.lang == 'de' or width >= 512)", True),
        ("not json.p < 0.1", False),
        ("json.lang in ['en', 'fr'] and 'bus' in txt and cls == 7", True),
        ("width / height > 1.4 and len(txt) == 9 and lower(txt) == 'a red bus'", True),
        ("json.tags[0] == 'a' and json['a-b'] == 1 and key == '0041' and shard == 's.tar'", True),
        ("status == 'written' and not exists(reason)", True),
        ("json.absent < 1", False),
        ("json.absent != 1", False),
        ("json.none == 0 or json.none != 0", False),
        ("not json.absent > 1", True),
        ("json.lang > 3", False),
        ("width / 0 > 1", False),
        ("exists(json.p) and not exists(json.absent)", True),
    ],
)
def test_a_condition(text, result):
    assert holds(text) is result


def test_it_must_hold_for_each_image_and_a_sample_without_any_has_no_width():
    assert holds("width > 500", (600, 700))
    assert not holds("width > 500", (600, 100))
    assert not holds("width > 500", ())


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('true')",
        "txt.upper()",
        "[x for x in txt]",
        "9 ** 9 ** 9 > 1",
        "lambda: 1",
        "width = 3",
        "json.lang in [en]",
        "json.p is None",
        "",
        "(" * 5000 + ")" * 5000,
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(UsageError, match="--where cannot be read"):
        Where(text)
