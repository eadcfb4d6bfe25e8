import random
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.tokenize.batching import batch_by_shape


def sample(*widths, copied=0):
    images = [SimpleNamespace(pixels=np.empty((1, width, 3)), tokens=width) for width in widths]
    return SimpleNamespace(images=images, size=10_000 * sum(widths) + copied)


@given(st.lists(st.lists(st.integers(1, 9), max_size=3)), st.integers(1, 20), st.integers(0, 40))
def test_samples_keep_their_order_and_leave_only_after_their_images(shapes, budget, window):
    samples, sent, completed = [sample(*widths) for widths in shapes], [], []
    for batch in batch_by_shape(samples, budget, window * 10_000):
        widths = [image.tokens for image in batch.images.values()]
        assert len(set(widths)) <= 1 and (sum(widths) <= budget or len(widths) == 1)
        sent += map(id, batch.images.values())
        assert all(id(image) in sent for each in batch.completes for image in each.images)
        completed += batch.completes
    assert list(map(id, completed)) == list(map(id, samples))
    assert len(sent) == sum(map(len, shapes))


def test_many_shapes_in_any_order_still_fill_their_batches():
    widths = random.Random(0).choices(range(100, 120), k=4000)
    batches = list(batch_by_shape(map(sample, widths), 960, window_bytes=340 * 1_100_000))
    assert sum(widths) / (960 * len(batches)) > 0.9


def test_a_rare_shape_holds_back_no_more_than_the_window_of_samples_without_pixels():
    read = []

    def samples():
        yield sample(1)
        for number in range(1000):
            read.append(number)
            yield sample(copied=100_000)

    written = 0
    for batch in batch_by_shape(samples(), 100, window_bytes=1_000_000):
        assert len(read) - written <= 11
        written += len(batch.completes)
    assert written == 1001
