"""Parquet files with images, laid out as Hugging Face `datasets` writes them."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.corpus import SIZES, image_bytes

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def picture(seed, format="JPEG"):
    return image_bytes(seed, SIZES[seed % len(SIZES)], format)


def cell(data, path=None):
    return {"bytes": data, "path": path}


def write_parquet(path, columns, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def captioned(seeds):
    return {
        "image": pa.array([cell(picture(seed), f"{seed}.jpg") for seed in seeds], IMAGE),
        "text": [f"caption {seed}" for seed in seeds],
        "label": list(seeds),
    }


def make_parquet_corpus(folder, files=2, rows=6):
    for file in range(files):
        columns = captioned(range(file * rows, (file + 1) * rows))
        write_parquet(Path(folder) / f"data/train-{file:05d}.parquet", columns, row_group_size=4)
    return Path(folder)
