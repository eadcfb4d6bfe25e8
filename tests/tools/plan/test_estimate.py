import io
import tarfile

import numpy as np
import pytest

from pipeline.errors import RefusedError
from pipeline.job.options import Job
from pipeline.shards.naming import name_shards
from pipeline.shards.sampling import draw_weighted
from pipeline.storage import Storage
from pipeline.tools.plan.cost import CostModel
from pipeline.tools.plan.estimate import Effort, estimate_totals
from tests.support.corpus import write_tar
from tests.support.simulated import MIXES, PUBLISHED, Corpus, photos

JOB = Job(input="unused", output="unused")
COST = CostModel(JOB, PUBLISHED).cost_of
LIGHT = Effort(shards=64, leading_samples=512, windows=128, streamed_bytes=64 << 20)
"""A quarter of the real effort, or less."""


def count_samples(folder, effort):
    shards = name_shards(Storage().list(str(folder)).values(), str(folder))
    return estimate_totals(shards, Storage(), lambda _, key, fields: {key: 1, "all": 1}, effort)


@pytest.mark.parametrize("mix", ["four sources", "sorted by size"])
def test_a_mixed_corpus_is_estimated_within_a_tenth_from_a_part_of_it(mix):
    corpus = Corpus(MIXES[mix], shards=16)
    totals = estimate_totals(corpus.shards, corpus, COST, LIGHT)
    assert totals.sums["tokens"] == pytest.approx(corpus.tokens(*JOB.views), rel=0.1)
    assert sum(corpus.reads) < 0.1 * sum(shard.file.size for shard in corpus.shards)


def test_the_cost_does_not_grow_with_the_corpus():
    reads = []
    for shards, samples in [(20, 300), (200, 1500)]:
        corpus = Corpus(lambda generator, _, n=samples: photos(generator, n), shards)
        estimate_totals(corpus.shards, corpus, lambda _, key, fields: {}, Effort(16, 128, 32))
        reads.append(sum(corpus.reads))
    assert reads[1] < 1.5 * reads[0]


def test_a_denied_shard_is_named_and_the_others_still_count():
    class Guarded(Corpus):
        def open(self, entry):
            if entry == self.shards[0].file:
                raise RefusedError("Access Denied.")
            return super().open(entry)

    corpus = Guarded(lambda generator, _: photos(generator, 5), shards=3)
    totals = estimate_totals(corpus.shards, corpus, COST, LIGHT)
    assert totals.unreadable == {corpus.shards[0].name: "Access Denied"}
    assert totals.sums["samples"] == 10


def test_drawn_shards_stand_for_small_and_large_ones_alike():
    corpus = Corpus(lambda generator, n: photos(generator, 1, 5000 if n % 50 else 100), 3000)
    weights = draw_weighted(corpus.shards, 256)
    assert len(weights) <= 256
    assert sum(weights.values()) == pytest.approx(3000, rel=0.03)
    size = sum(shard.file.size * weight for shard, weight in weights.items())
    assert size == pytest.approx(sum(shard.file.size for shard in corpus.shards), rel=0.03)


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_windows_that_cover_a_shard_count_each_sample_once(tmp_path, format):
    generator = np.random.default_rng(0)
    with tarfile.open(tmp_path / "a.tar", "w", format=format) as tar:
        for number in range(120):
            for field in ("a.bin", "b.bin", "txt")[: 1 + number % 3]:
                member = tarfile.TarInfo(f"{number}.{field}")
                member.size, member.mtime = int(generator.integers(0, 3000)), 0.5
                tar.addfile(member, io.BytesIO(generator.bytes(member.size)))
    sums = count_samples(tmp_path, Effort(leading_samples=3, windows=97)).sums
    assert sums == {**dict.fromkeys(map(str, range(120)), 1), "all": 120}


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_a_long_compressed_shard_is_judged_by_its_beginning(tmp_path, compression):
    generator = np.random.default_rng(0)
    members = {f"{n}.bin": generator.bytes(1500) + bytes(n % 7 * 300) for n in range(1200)}
    path = write_tar(tmp_path / f"a.tar.{compression}", members, f"w:{compression}")
    totals = count_samples(tmp_path, Effort(streamed_bytes=path.stat().st_size // 5))
    assert totals.sums["all"] == pytest.approx(1200, rel=0.03)
    assert (totals.from_beginnings, totals.samples_read < 600) == (1, True)
