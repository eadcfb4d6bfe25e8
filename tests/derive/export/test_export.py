import warnings

import numpy as np
import torch

from pipeline import TokenDataset
from tests.support.commands import shardtok_here
from tests.support.packing import sample_of, write_chat_tokenizer
from tests.support.training import (
    grid_members,
    make_output,
    random_grid,
    token_samples,
    write_output,
    write_text_tokenizer,
)


def export(source, to, format, *more):
    options = "--to", to, "--format", format, "--executor", "inline", "--json"
    return shardtok_here("export", source, *options, *more)


def exported(folder):
    return {
        str(path.relative_to(folder)): torch.load(path, weights_only=True)
        for path in sorted(folder.rglob("*.pt"))
    }


def test_pt_files_hold_flat_ids_and_the_size_in_pixels(tmp_path):
    grid, left = random_grid(0, (2, 3)), random_grid(1, (4, 1))
    fields = {**grid_members("tokens", grid), **grid_members("left.tokens", left), "txt": b"x"}
    write_output(tmp_path / "tokens", {"a.tar": {"k": fields}, "a/b.tar": {"k": fields}})
    done = export(tmp_path / "tokens", tmp_path / "pt", "llada-pt")
    assert (done.returncode, done.json["samples"]["written"]) == (0, 2), done.stderr
    files = exported(tmp_path / "pt")
    assert set(files) == {"a/k.pt", "a/k.left.pt", "a/b/k.pt", "a/b/k.left.pt"}
    for name, ids, size in [("a/k.pt", grid, [48, 32]), ("a/b/k.left.pt", left, [16, 64])]:
        assert files[name]["semantic_token_ids"].dtype == torch.int64
        assert files[name]["semantic_token_ids"].tolist() == ids.ravel().tolist()
        assert list(files[name]["metadata"]["processed_size"]) == size


def test_all_views_are_exported_unless_one_is_picked(tmp_path):
    fields = grid_members("lo.tokens", np.array([[1]])) | grid_members("hi.tokens", np.array([[2]]))
    tokens = write_output(tmp_path / "tokens", {"a.tar": {"k": fields}}, ["hi=exact", "lo=exact"])
    assert export(tokens, tmp_path / "all", "llada-pt").json["tokens"] == 2
    assert list(exported(tmp_path / "all")) == ["a/k.hi.pt", "a/k.lo.pt"]
    assert export(tokens, tmp_path / "hi", "llada-pt", "--view", "hi").json["tokens"] == 1
    assert exported(tmp_path / "hi")["a/k.pt"]["semantic_token_ids"].tolist() == [2]


def test_a_lost_file_is_written_again_with_the_same_bytes(tmp_path):
    arguments = make_output(tmp_path / "tokens", [3, 2]), tmp_path / "pt", "llada-pt"
    export(*arguments)
    lost = tmp_path / "pt/00000/0001.pt"
    before = lost.read_bytes()
    lost.unlink()
    assert export(*arguments).json["shards"]["processed"] == 1
    assert lost.read_bytes() == before


def test_a_damaged_shard_leaves_no_file(tmp_path):
    shard = make_output(tmp_path / "tokens", [3, 1]) / "00000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"caption 0 2", b"caption 0 !"))
    done = export(tmp_path / "tokens", tmp_path / "pt", "llada-pt")
    assert (done.returncode, done.json["failed"][0]["reason"]) == (1, "changed_shard")
    assert list(exported(tmp_path / "pt")) == ["00001/0000.pt"]


def test_no_key_escapes_its_folder_or_overwrites_another(tmp_path):
    keys = ["k", "../../up", f"{tmp_path}/absolute", "K", "d/k", "d%2Fk", "x" * 300, "\udcff", "k"]
    samples = [(key, grid_members("tokens", np.array([[n]]))) for n, key in enumerate(keys)]
    write_output(tmp_path / "tokens", {"a.tar": samples})
    done = export(tmp_path / "tokens", tmp_path / "out/pt", "llada-pt")
    assert done.returncode == 0, done.stderr
    files = exported(tmp_path)
    assert {name.rpartition("/")[0] for name in files} == {"out/pt/a"}
    found = {f["semantic_token_ids"].item(): f["metadata"]["key"] for f in files.values()}
    assert found == dict(enumerate(keys))


def test_a_rerun_leaves_no_file_of_a_shards_earlier_version(tmp_path):
    arguments = make_output(tmp_path / "tokens", [3, 2]), tmp_path / "pt", "llada-pt"
    assert export(*arguments).json["shards"]["processed"] == 2
    write_output(tmp_path / "tokens", {"00000.tar": token_samples(5, 1)})
    assert export(*arguments).json["shards"]["processed"] == 1
    assert list(exported(tmp_path / "pt")) == ["00000/0000.pt", "00001/0000.pt", "00001/0001.pt"]


def test_megatrons_own_reader_finds_every_sequence(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns of each GPU library that is absent
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    tokens, packed = make_output(tmp_path / "tokens", [20, 7]), tmp_path / "packed"
    text = write_text_tokenizer(tmp_path / "text", image_token_offset=157184)
    options = "--length", 96, "--text-tokenizer", text, "--executor", "inline"
    assert shardtok_here("pack", tokens, "--to", packed, *options).returncode == 0
    unpacked = export(tokens, tmp_path / "bin", "megatron")
    assert (unpacked.returncode, "shardtok pack" in unpacked.stderr) == (2, True)

    done = export(packed, tmp_path / "bin", "megatron")
    assert done.returncode == 0, done.stderr
    readers = [IndexedDataset(str(tmp_path / "bin" / name)) for name in ("00000", "00001")]
    sequences = [reader[n].tolist() for reader in readers for n in range(len(reader))]
    assert sequences == [sequence["input_ids"].tolist() for sequence in TokenDataset(packed)]
    assert (done.json["sequences"], done.json["samples"]["written"]) == (len(sequences), 27)
    for reader in readers:
        assert reader.document_indices.tolist() == list(range(len(reader) + 1))


def test_megatron_warns_that_it_drops_a_conversations_loss_mask(tmp_path, pack_samples):
    write_chat_tokenizer(tmp_path / "text")
    samples = {"k": sample_of({"c": [{"user": "Well?", "assistant": "Yes."}]})}
    done = export(pack_samples(samples, chat="json.c").output, tmp_path / "bin", "megatron")
    assert (done.returncode, "no place for the loss mask" in done.stderr) == (0, True)
