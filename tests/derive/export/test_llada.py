import unicodedata

from hypothesis import example, given
from hypothesis import strategies as st

from pipeline.derive.export.llada import file_name

AWKWARD = st.text(st.sampled_from("aA./\\~2%é\udcff\0"), max_size=4)


@given(st.lists(AWKWARD | st.text(max_size=300)))
@example(["a", "a", "a~2", "A", "..", "", "x" * 500, "x" * 501, "é", "e\u0301"])
def test_any_keys_give_distinct_plain_names(keys):
    taken = set()
    names = [file_name(key, taken) for key in keys]
    assert len({unicodedata.normalize("NFC", name).lower() for name in names}) == len(keys)
    for name in names:
        assert len(name.encode()) <= 220
        assert not name.startswith(".")
        assert not {"/", "\\", "\0"} & set(name)


def test_an_ordinary_key_is_its_own_name():
    keys = ["000123", "café photo", "train/1", "000123"]
    taken = set()
    names = [file_name(key, taken) for key in keys]
    assert names == ["000123.pt", "café photo.pt", "train%2F1.pt", "000123~2.pt"]
