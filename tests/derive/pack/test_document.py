import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline import TokenDataset
from pipeline.derive.pack.sequences import IdRun, LaidOutSample, group_samples
from tests.support.commands import shardtok_here
from tests.support.packing import packed_samples, sample_of, sequences_in, unpack
from tests.support.training import random_grid, write_text_tokenizer

LISTS = "json.texts,json.images"


def document(parts):
    texts = [part if isinstance(part, str) else None for part in parts]
    images = [None if text else "https://example.com/a.jpg" for text in texts]
    return sample_of({"texts": texts, "images": images}, [p for p in parts if isinstance(p, list)])


def test_documents_come_back_whole_and_are_split_only_between_parts(tmp_path, pack_samples):
    text = write_text_tokenizer(tmp_path / "text")
    grids = [random_grid(n, (4, 5)).tolist() for n in range(12)]
    documents = {
        "short": ["a <boi> b", grids[0]],
        "long": [part for n, grid in enumerate(grids) for part in (f"text {n} " * 3, grid)],
        "words": ["only text"],
    }
    result = pack_samples({k: document(v) for k, v in documents.items()}, 64, interleave=LISTS)
    found = packed_samples(result.output)
    assert {key: unpack(ids, text) for key, (ids, _) in found.items()} == documents
    assert (result.samples["written"], result.split_documents) == (3, 1)

    pieces = []
    for sequence in sequences_in(result.output):
        assert sequence.loss_mask.tolist() == (sequence.segments > 0).tolist()
        for number, source in enumerate(sequence.sources, 1):
            parts = unpack(sequence.input_ids[sequence.segments == number].tolist(), text)
            assert all(part in documents[source["key"]] for part in parts)
            pieces += [source["piece"]] if source["key"] == "long" else []
    assert pieces == list(range(len(pieces)))
    assert len(TokenDataset(result.output)) == result.sequences
    assert shardtok_here("verify", result.output).returncode == 0


def test_a_text_that_no_sequence_holds_is_cut_and_loses_nothing(tmp_path, pack_samples):
    text = write_text_tokenizer(tmp_path / "text")
    parts = [[[1]], "some words " * 20_000, [[2]]]
    result = pack_samples({"k": document(parts)}, 8192, interleave=LISTS)
    assert unpack(packed_samples(result.output)["k"][0], text) == parts


def test_a_document_that_does_not_fit_its_images_is_skipped(tmp_path, pack_samples):
    write_text_tokenizer(tmp_path / "text")
    samples = {
        "fine": document(["a"]),
        "image_mismatch": sample_of({"texts": [None, None], "images": ["x", "y"]}, [[[1]]]),
        "too_long": document([random_grid(0, (8, 8)).tolist()]),
        "bad_document-1": sample_of({"texts": ["a"], "images": []}),
        "bad_document-2": sample_of({"texts": ["a"], "images": ["x"]}, [[[1]]]),
        "bad_document-3": sample_of({"texts": "a", "images": [None]}),
        "no_tokens": sample_of({"texts": [], "images": []}),
    }
    result = pack_samples(samples, 64, interleave=LISTS)
    listed = shardtok_here("status", result.output, "--skipped").json_lines
    assert {row["key"]: row["reason"] for row in listed} == {
        key: key.partition("-")[0] for key in samples if key != "fine"
    }


@given(st.lists(st.lists(st.integers(1, 45), min_size=1, max_size=6), max_size=12))
def test_grouping_keeps_every_id_once_and_in_order(documents):
    samples = [
        LaidOutSample(
            "a.tar", str(key), [IdRun(np.arange(n), part) for part, n in enumerate(sizes)]
        )
        for key, sizes in enumerate(documents)
    ]
    found = {sample.key: [] for sample in samples}
    for group in group_samples(samples, 20):
        assert 0 < sum(piece.length for piece in group) <= 20
        for piece in group:
            for span in piece.spans:
                size = documents[int(piece.key)][span.part]
                assert len(span.ids) == size or size > 20
                found[piece.key] += span.ids.tolist()
    assert list(found.values()) == [[n for size in each for n in range(size)] for each in documents]
