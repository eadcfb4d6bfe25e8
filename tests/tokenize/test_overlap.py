"""Reading, decoding and the device run beside each other, within bounds."""

import threading
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from pipeline import Job
from pipeline.execution.attempt import Attempt
from pipeline.execution.watchdog import Liveness
from pipeline.shards.naming import Shard
from pipeline.shards.sample import Sample
from pipeline.tokenize.batching import DeviceQueue, batch_within
from pipeline.tokenize.decoding import Decoders, PixelBudget
from pipeline.tokenize.preprocess import Preprocessor
from tests.support.commands import wait_until
from tests.support.corpus import image_bytes


@given(st.lists(st.integers(1, 30)), st.integers(1, 20))
def test_batches_keep_the_order_and_the_budget_and_are_full(sizes, budget):
    batches = list(batch_within(sizes, lambda size: (size,), (budget,)))
    assert [size for batch in batches for size in batch] == sizes
    assert all(sum(batch) <= budget or len(batch) == 1 for batch in batches)
    assert all(sum(batches[n]) + batches[n + 1][0] > budget for n in range(len(batches) - 1))


def test_the_reader_runs_ahead_of_a_slow_consumer_but_not_far():
    rules, image, read = Preprocessor(Job(input="a", output="b"), 16), image_bytes(), []

    def samples():
        for number in range(300):
            read.append(number)
            yield Sample(str(number), {"jpg": image})

    results = Decoders(rules, 2, 10 * 128 * 128 * 3).map_ahead(
        samples(), Attempt(Shard("a.tar", "", None))
    )
    for number, result in enumerate(results):
        assert result.key == str(number)
        wait_until(lambda taken=number: len(read) >= min(300, taken + 9))
        assert len(read) <= number + 20
    assert len(read) == 300


def test_images_are_decoded_within_the_budget_and_a_huge_one_alone():
    budget, inside, seen, lock = PixelBudget(10), [], [], threading.Lock()

    def decode(pixels):
        with budget.admit(pixels):
            with lock:
                inside.append(pixels)
                seen.append(list(inside))
            threading.Event().wait(0.002)
            with lock:
                inside.remove(pixels)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(decode, [3, 3, 25, 4, 6, 3] * 20))
    assert all(sum(group) <= 10 or group == [25] for group in seen)
    assert any(len(group) > 1 for group in seen)


def test_the_shard_that_came_first_gets_the_device_first():
    queue, order, go = DeviceQueue(1), [], threading.Event()
    first, second = Liveness(), Liveness()
    handed = {"second": threading.Event(), "first": threading.Event()}

    def work(batch):
        order.append(batch)
        go.wait()

    def batches(name):
        yield from (name, name)
        handed[name].set()

    with ThreadPoolExecutor(2) as pool:
        for name, liveness in (("second", second), ("first", first)):
            pool.submit(list, queue.map(work, batches(name), liveness))
            handed[name].wait()
            wait_until(lambda: order)
        go.set()
    assert order == ["second", "first", "first", "second"]
