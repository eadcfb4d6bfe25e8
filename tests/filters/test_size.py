import pickle

import pytest

from pipeline import Job
from pipeline.output.layout import Output
from pipeline.shards.sample import Sample
from pipeline.tokenize.preprocess import Preprocessor
from pipeline.tokenize.selection import open_selection
from tests.support.corpus import image_bytes

GOOD, SMALL, OBLONG = (image_bytes(size=size) for size in [(64, 128), (63, 64), (64, 129)])


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"jpg": GOOD}, None),
        ({"a.jpg": GOOD, "b.jpg": SMALL}, "min_side"),
        ({"a.jpg": OBLONG, "b.jpg": SMALL}, "max_aspect"),
        ({"jpg": GOOD, "thumb.jpg": SMALL}, None),
        ({"a.jpg": b"no image", "b.jpg": SMALL}, None),
    ],
    ids=["at the limits", "any image", "the first one", "a dropped field", "left to the decoder"],
)
def test_the_first_tokenized_image_out_of_bounds_gives_the_reason(fields, reason):
    job = Job(input="in", output="out", min_side=64, max_aspect=2, drop="thumb.jpg")
    rules = Preprocessor(job, 16, selection=open_selection(job, Output.at("out")))
    row = pickle.loads(pickle.dumps(rules)).prepare(Sample("key", fields)).rows[0]
    assert (row.reason if row.status == "filtered" else None) == reason
