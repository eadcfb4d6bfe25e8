"""Token outputs with known ids, written without a model, and a small text tokenizer."""

import hashlib
import json
from contextlib import closing
from pathlib import Path

import numpy as np

from pipeline.output.index import index_rows
from pipeline.output.kinds import KINDS
from pipeline.output.layout import Output
from pipeline.output.ledger import LEDGER, Ledger
from pipeline.output.receipt import Receipt
from pipeline.output.records import to_json
from pipeline.output.spool import Spool
from pipeline.output.table import SampleRow, SampleTable
from pipeline.output.writer import OutputWriter
from pipeline.shards.fields import npy_bytes
from tests.support.corpus import write_tar

CODES = 512
OFFSET = 1000
PAD = 1


def grid_members(stem, ids):
    rows, columns = ids.shape
    geometry = {"source": "jpg", "processed_size": [columns * 16, rows * 16]}
    return {
        f"{stem}.npy": npy_bytes(ids.astype("<u2")),
        f"{stem}.json": json.dumps(geometry).encode(),
    }


def random_grid(seed, shape=None):
    generator = np.random.default_rng(seed)
    return generator.integers(0, CODES, shape or generator.integers(1, 6, 2))


def token_samples(shard, count):
    """Keys repeat between shards, as they do in real corpora."""
    return {
        f"{index:04d}": {
            **grid_members("tokens", random_grid([shard, index])),
            "txt": f"caption {shard} {index}".encode(),
        }
        for index in range(count)
    }


def write_output(folder, shards, views=("native:800",)):
    """`shards` maps names to samples. Shards that are there already stay in the index."""
    folder = Path(folder)
    index = folder / "index.json"
    rows = (
        {row["url"]: row for row in json.loads(index.read_text())["shardlist"]}
        if index.exists()
        else {}
    )
    for name, samples in shards.items():
        keyed = samples.items() if isinstance(samples, dict) else samples
        members = [(f"{k}.{f}", data) for k, fields in keyed for f, data in fields.items()]
        data = write_tar(folder / name, members).read_bytes()
        sha256 = hashlib.sha256(data).hexdigest()
        rows[name] = {
            "url": name,
            "nsamples": len(samples),
            "filesize": len(data),
            "sha256": sha256,
        }
    dataset = {
        "format": 1,
        "kind": "tokens",
        "input_root": "/corpus",
        "recipe": {"views": list(views)},
        "fingerprint": "f" * 16,
        "codebook_size": CODES,
    }
    (folder / "_meta").mkdir(parents=True, exist_ok=True)
    (folder / "_meta/dataset.json").write_text(json.dumps(dataset))
    shardlist = [rows[name] for name in sorted(rows)]
    index.write_text(
        json.dumps({"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": shardlist})
    )
    return folder


def make_output(folder, counts, first=0):
    shards = {f"{n:05d}.tar": token_samples(n, count) for n, count in enumerate(counts, first)}
    return write_output(folder, shards)


def commit_output(folder, counts, removed=()):
    """Like `make_output`, with receipts and tables. It leaves out the (shard, key) in `removed`."""
    output = Output.at(str(write_output(folder, {})))
    writer, done = OutputWriter(output, lambda: None), {}
    for number, count in enumerate(counts):
        name, rows = f"{number:05d}.tar", [[SampleRow("bad", status="skipped")]]
        with closing(Spool(KINDS["tokens"], name)) as spool:
            with spool.create_tar() as tar:
                for key, fields in token_samples(number, count).items():
                    is_gone = (name, key) in removed
                    rows.append([SampleRow(key, status="removed" if is_gone else "written")])
                    if not is_gone:
                        tar.add(key, fields)
            spool.table = SampleTable(rows).encode(name)
            (Path(folder) / name).unlink(missing_ok=True)
            receipt = Receipt(name, name, 0, "", "", 0, "", "", {"written": tar.samples})
            done[name] = writer.commit(spool, receipt, "f" * 16)
    (Path(folder) / LEDGER).write_bytes(Ledger(done).encode())
    index = {"shardlist": index_rows(Ledger(done))}
    (Path(folder) / "index.json").write_bytes(to_json(index))
    return Path(folder)


def ids_in(batches):
    return [pair for b in batches for pair in zip(b["__shard__"], b["__key__"], strict=True)]


def sample_ids(counts):
    return [(f"{n:05d}.tar", f"{i:04d}") for n, count in enumerate(counts) for i in range(count)]


def image_marks(sides=64):
    return [
        "<|image|>",
        "<boi>",
        "<|/image|>",
        *(f"<|reserved_token_{n}|>" for n in range(sides + 1)),
    ]


def byte_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = ["<eos>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:2])
    return tokenizer


def write_text_tokenizer(folder, marks=None, tokenizer=None, **config):
    tokenizer = tokenizer or byte_tokenizer()
    tokenizer.add_special_tokens(image_marks() if marks is None else marks)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"image_token_offset": OFFSET, "pad_token_id": PAD, **config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def pair_captions(input):
    """The captions that `PairDataset` gives its tokenizer."""
    import torch

    from pipeline import PairDataset

    def code_points(texts):
        return torch.tensor([[*map(ord, text)] for text in texts])

    return ["".join(map(chr, ids)) for _, ids in PairDataset(input, tokenizer=code_points)]
