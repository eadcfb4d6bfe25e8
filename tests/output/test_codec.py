import numpy as np
import pytest

from pipeline.output import codec

IDS = np.arange(6).reshape(2, 3)
VIEWS = ["hi=bucket:512", "lo=square:256"]


def grid(name, source, ids=IDS):
    return codec.encode_grid(name, ids, {"source": source}, 512)


@pytest.mark.parametrize(
    ("field", "is_unique", "view", "name"),
    [
        ("jpg", True, "native:800", "tokens"),
        ("left.jpg", True, "native:800", "left.tokens"),
        ("left.jpg", True, "hi=bucket:512", "left.hi.tokens"),
        ("png", False, "native:800", "png.tokens"),
    ],
)
def test_a_grid_is_named_as_documented_and_read_back(field, is_unique, view, name):
    prefix, view_name = codec.image_prefix(field, is_unique), codec.find_view([view], None, "")
    assert codec.grid_name(prefix, view_name) == name
    (found,) = codec.own_grids(grid(name, field), [view])
    assert (found.name, found.view, found.source) == (name, view, field)
    assert found.ids.tolist() == IDS.tolist()


@pytest.mark.parametrize(("codes", "stored"), [(65_536, "<u2"), (65_537, "<u4"), (2**32, "<u4")])
def test_the_largest_id_fits_its_type(codes, stored):
    largest = codes - 1
    ids = codec.read_array(codec.encode_grid("tokens", np.array([[largest]]), {}, codes), "tokens")
    assert (ids.dtype.str, ids.item()) == (stored, largest)


def test_grids_that_were_copied_from_the_input_are_not_ours():
    fields = grid("hi.tokens", "jpg") | grid("old.tokens", "jpg") | {"text.tokens.npy": b""}
    assert codec.grid_names(fields) == ["hi.tokens", "old.tokens"]
    assert [each.name for each in codec.own_grids(fields, VIEWS)] == ["hi.tokens"]


def test_a_picked_view_loses_its_name_and_the_others_go():
    fields = {"txt": b"a cat"} | grid("hi.tokens", "jpg") | grid("lo.tokens", "jpg", IDS[:1])
    picked = codec.pick_view(fields, codec.find_view(VIEWS, "square:256", ""))
    assert picked == {"txt": b"a cat"} | grid("tokens", "jpg", IDS[:1])


def test_a_malformed_grid_is_named():
    with pytest.raises(ValueError, match=r"tokens\.npy is not an array"):
        codec.own_grids(grid("tokens", "jpg") | {"tokens.npy": b"\x93NUMPY"}, ["exact"])


def test_a_sequence_is_read_back_with_its_counts():
    arrays = np.arange(5, dtype="<u4"), np.array([1, 1, 2, 0, 0], "<u2"), np.zeros(5, "u1")
    fields = codec.PackedSequence(*arrays, [{"length": 2}, {"length": 1}]).encode()
    assert list(fields) == ["input_ids.npy", "segments.npy", "parts.npy", "sources.json"]
    sequence = codec.PackedSequence.decode(fields)
    assert sequence.segments.tolist() == [1, 1, 2, 0, 0]
    assert sequence.counts == {"written": 2, "tokens": 3, "sequences": 1, "padding": 2}


def test_latents_are_read_back_apart_from_tokens_that_the_input_had():
    latents = np.linspace(-2, 2, 48).reshape(2, 4, 2, 3)
    name = codec.grid_name("", "hi", codec.grid_kind(None))
    fields = codec.encode_grid(name, latents, {"source": "jpg"}, None) | grid("hi.tokens", "jpg")
    (found,) = codec.own_grids(fields, VIEWS, codec.LATENTS)
    assert (found.name, found.tokens, found.ids.dtype) == ("hi.latents", 6, np.float16)
    assert np.array_equal(found.ids, latents.astype(np.float16))
    assert "latents.npy" in codec.pick_view(fields, "hi", codec.LATENTS)
    with pytest.raises(ValueError, match="not a grid of float16 latents"):
        codec.own_grids(grid("hi.latents", "jpg"), VIEWS, codec.LATENTS)
