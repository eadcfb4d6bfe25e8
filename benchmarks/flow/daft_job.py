"""Daft's side of `benchmarks.flow.parquet`, which starts it in Daft's own environment."""

import sys
from pathlib import Path

import daft

from benchmarks.flow.stock import BATCH, StockTokenizer, threads_for


def main(corpus: Path, output: Path, model: Path, mark: Path, actors: int) -> None:
    # One instance runs in Daft's own process, so that no pixels are copied to another.
    @daft.cls(max_concurrency=actors if actors > 1 else None)
    class Tokenizer:
        def __init__(self) -> None:
            self._tokenizer = StockTokenizer(model, mark, threads_for(actors))

        @daft.method.batch(return_dtype=daft.DataType.binary(), batch_size=BATCH)
        def encode(self, images: daft.Series) -> list[bytes]:
            return self._tokenizer.encode(images.to_pylist())

    rows = daft.read_parquet(str(corpus))
    images = daft.functions.decode_image(rows["image"]["bytes"])
    rows.select("text", tokens=Tokenizer().encode(images)).write_parquet(str(output))


if __name__ == "__main__":
    corpus, output, model, mark = map(Path, sys.argv[1:5])
    main(corpus, output, model, mark, int(sys.argv[5]))
