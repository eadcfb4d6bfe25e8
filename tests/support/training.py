"""Token outputs with known ids, written without a model, and a small text tokenizer."""

import hashlib
import json
from pathlib import Path

import numpy as np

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
