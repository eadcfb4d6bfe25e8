from pathlib import Path

import datasets
import duckdb
import numpy as np
import pyarrow.parquet as pq

import pipeline
from tests.support.commands import shardtok_here
from tests.support.packing import sample_of, sequences_in
from tests.support.training import (
    grid_members,
    make_output,
    random_grid,
    write_output,
    write_text_tokenizer,
)


def export(source, to, **options):
    result = pipeline.export(source, to=to, format="parquet", executor="inline", **options)
    assert result.exit_status == 0, result.failed
    return result


def load(folder):
    return datasets.load_dataset(str(folder), split="train", cache_dir=folder.parent / "cache")


def test_datasets_and_duckdb_read_every_sequence(tmp_path, pack_samples):
    write_text_tokenizer(tmp_path / "text")
    samples = {n: sample_of({"t": ["x" * 30 * n, None]}, [[[n]]]) for n in range(1, 5)}
    packed, out = pack_samples(samples, 64, interleave="json.t,json.i").output, tmp_path / "out"
    result, sequences = export(packed, out), list(sequences_in(packed))
    rows = load(out)
    for name in ("input_ids", "segments", "parts", "loss_mask"):
        assert list(rows[name]) == [getattr(sequence, name).tolist() for sequence in sequences]
    assert list(rows["sources"]) == [[{"piece": None} | s for s in q.sources] for q in sequences]
    query = f"select count(*), sum(list_sum(loss_mask::int[])) from '{out}/**/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(result.sequences, result.tokens)]
    assert result.samples["written"] == 4
    assert shardtok_here("verify", out).returncode == 0


def test_samples_with_different_fields_share_one_schema_and_lose_nothing(tmp_path):
    odd = {
        "two\udcff": sample_of({"a": 1}, [[[1, 2]], [[3], [4]]]) | {"cls": b"7"},
        "bare": {"txt": "café".encode("latin-1")},
    }
    tokens, out = write_output(make_output(tmp_path / "t", [2]), {"d/b.tar": odd}), tmp_path / "out"
    result = export(tokens, out)
    assert (result.samples["written"], result.sequences) == (4, None)
    first, _, two, bare = load(out)
    (grid,) = first["grids"]
    ids = np.reshape(grid["tokens"], (grid["rows"], grid["columns"]))
    assert (first["txt"], ids.tolist()) == ("caption 0 0", random_grid([0, 0]).tolist())
    assert (two["shard"], two["key"], two["json"]) == ("d/b.tar", "two\\udcff", '{"a": 1}')
    assert [(g["name"], g["rows"], g["tokens"]) for g in two["grids"]] == [
        ("0.tokens", 1, [1, 2]),
        ("1.tokens", 2, [3, 4]),
    ]
    assert two["other_fields"] == [{"name": "cls", "data": b"7"}]
    assert (bare["txt"], bare["other_fields"]) == (None, [{"name": "txt", "data": b"caf\xe9"}])
    query = f"select sum(len(g.tokens)) from (select unnest(grids) g from '{out}/**/*.parquet')"
    assert duckdb.sql(query).fetchall() == [(result.tokens,)]


def test_row_groups_are_bounded_and_a_rerun_writes_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.derive.export.parquet.ROW_GROUP_BYTES", 4000)
    samples = {n: grid_members("tokens", random_grid(n, (32, 32))) for n in range(5)}
    tokens = write_output(tmp_path / "tokens", {"a.tar": samples})
    file = Path(export(tokens, tmp_path / "out").output, "a.parquet")
    assert (pq.read_metadata(file).num_row_groups, pq.read_metadata(file).num_rows) == (3, 5)
    before = file.read_bytes()
    file.unlink()
    export(tokens, tmp_path / "out")
    assert file.read_bytes() == before
