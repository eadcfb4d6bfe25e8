from itertools import count

import pytest

import pipeline
from tests.support.training import write_output


@pytest.fixture
def pack_samples(tmp_path):
    """Packs one shard of samples into a new folder, with the text tokenizer in `text`."""
    numbers = count()

    def pack(samples, length=512, **options):
        folder = tmp_path / str(next(numbers))
        tokens = write_output(folder / "tokens", {"a.tar": samples})
        places = {"to": folder / "packed", "text_tokenizer": tmp_path / "text"}
        return pipeline.pack(tokens, length=length, executor="inline", **places, **options)

    return pack
