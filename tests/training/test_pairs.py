import json
from collections import Counter
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from pipeline import CaptionTokenizer, ImageTransform, PairDataset, TokenDataset
from pipeline.errors import ShardError, UsageError
from tests.support.corpus import image_bytes, write_tar
from tests.support.parquet import cell, picture, write_parquet
from tests.support.pictures import encoded, noise
from tests.support.training import write_output

IMAGE = image_bytes(0, (40, 36))


def numbers(captions):
    return torch.tensor([[int(caption)] for caption in captions])


def draw(image):
    return torch.rand(1, dtype=torch.float64)


def numbered(folder, *args, **options):
    """Its pairs are (a random draw, the caption's number)."""
    return PairDataset(folder, *args, transform=draw, tokenizer=numbers, **options)


def flat(pairs):
    return [
        each
        for draws, ids in pairs
        for each in zip(ids.flatten().tolist(), draws.flatten().tolist(), strict=True)
    ]


def numbers_of(pairs):
    return [number for number, _ in flat(pairs)]


@pytest.fixture
def uneven(tmp_path):
    """Captions 0 to 29, two for each image, and a corrupt image in each of three shards."""
    for shard, samples in enumerate([range(2), range(2, 20), range(20, 30)]):
        members = {"bad.jpg": b"no image", "bad.txt": b"-1\n-2"}
        for number in samples[::2]:
            members |= {
                f"{number}.jpg": IMAGE,
                f"{number}.txt": f"{number}\n{number + 1}\n".encode(),
            }
        write_tar(tmp_path / f"{shard}.tar", members)
    return tmp_path


def test_pairs_have_clips_shapes_by_default(corpus):
    images, ids = next(iter(PairDataset(corpus, batch_size=3)))
    assert (images.shape, images.dtype) == ((3, 3, 224, 224), torch.float32)
    assert torch.equal(ids, CaptionTokenizer()([f"caption 000000{n}" for n in range(3)]))


@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (2, 0), (7, 0), (1, 2), (2, 2)])
def test_every_caption_comes_once_and_every_bad_image_is_counted_once(uneven, world_size, workers):
    seen, skipped = [], Counter()
    for rank in range(world_size):
        dataset = numbered(uneven, True, 3, rank, world_size, batch_size=4, shuffle_buffer=5)
        seen += flat(DataLoader(dataset, batch_size=None, num_workers=workers))
        skipped.update(dataset.skipped)
    assert sorted(number for number, _ in seen) == list(range(30))
    assert len({random for _, random in seen}) == 30
    assert skipped == {"unreadable": 3, "no_image": 0, "no_caption": 0}


@pytest.mark.parametrize(("drop_last", "sizes"), [(True, [4] * 5), (False, [4] * 5 + [2])])
def test_samples_per_epoch_keeps_ranks_in_step_on_uneven_shards(uneven, drop_last, sizes):
    for rank in range(3):
        options = {"batch_size": 4, "drop_last": drop_last, "samples_per_epoch": 68}
        dataset = numbered(uneven, True, 0, rank, 3, **options)
        loader = DataLoader(dataset, batch_size=None, num_workers=2)
        assert [len(ids) for _, ids in loader] == sizes
        assert len(loader) == len(sizes)


def test_no_pair_repeats_before_a_reader_has_given_them_all(uneven):
    seen = numbers_of(numbered(uneven, True, samples_per_epoch=60))
    assert sorted(seen[:30]) == sorted(seen[30:]) == list(range(30))
    assert seen[:30] != seen[30:]


def test_order_and_crops_follow_from_seed_and_epoch_and_leave_torchs_generator_alone(uneven):
    before = torch.get_rng_state()
    dataset = numbered(uneven, True)
    first = flat(dataset)
    assert first == flat(numbered(uneven, True)) != flat(numbered(uneven, True, 1))
    dataset.set_epoch(1)
    assert numbers_of(dataset) != [number for number, _ in first]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("samples_per_epoch", [None, 90])
def test_resuming_after_every_batch_gives_the_unbroken_pairs(uneven, shuffle, samples_per_epoch):
    def fresh():
        options = {"batch_size": 2, "shuffle_buffer": 5, "samples_per_epoch": samples_per_epoch}
        return numbered(uneven, shuffle, 0, 0, 2, **options)

    whole, seen, dataset = flat(fresh()), [], fresh()
    while batch := flat(islice(dataset, 1)):
        seen += batch
        state, dataset = json.dumps(dataset.state_dict()), fresh()
        dataset.load_state_dict(json.loads(state))
    assert seen == whole


@pytest.mark.parametrize("synthetic", [False, True])
def test_a_stateful_loader_resumes_its_workers(uneven, synthetic):
    def fresh():
        options = {"batch_size": 4, "samples_per_epoch": 40, "synthetic": synthetic}
        dataset = PairDataset(uneven, True, transform=ImageTransform(8, train=True), **options)
        return StatefulDataLoader(dataset, batch_size=None, num_workers=2)

    loader, resumed = fresh(), fresh()
    batches = iter(loader)
    assert len(list(islice(batches, 3))) == 3
    resumed.load_state_dict(loader.state_dict())
    torch.testing.assert_close(list(resumed), list(batches), rtol=0, atol=0)


def test_images_and_captions_are_found_by_name(tmp_path):
    members = {
        "a.left.png": b"no image",
        "a.right.jpg": IMAGE,
        "a.json": b'{"captions": ["1", "2", null, " "], "alt": "3"}',
        "b.right.jpg": IMAGE,
        "c.txt": b"4",
    }
    write_tar(tmp_path / "0.tar", members)
    dataset = numbered(tmp_path, image="right")
    assert numbers_of(dataset) == [1, 2]
    assert dataset.skipped == {"unreadable": 0, "no_image": 1, "no_caption": 1}
    assert numbers_of(numbered(tmp_path, image="right.jpg", captions="json.alt")) == [3]


def test_heic_and_jpeg_xl_are_images_where_a_sample_has_no_other(tmp_path):
    heic, jxl = encoded(noise(32, 16), "HEIF"), encoded(noise(48, 16), "JXL")
    members = {"a.heic": heic, "a.txt": b"1", "b.jxl": jxl, "b.txt": b"2"}
    members |= {"c.heic": heic, "c.png": encoded(noise(8, 16), "PNG"), "c.txt": b"3"}
    write_tar(tmp_path / "0.tar", members)
    pairs = PairDataset(tmp_path, transform=lambda image: image.width, tokenizer=list)
    assert [width for width, _ in pairs] == [32, 48, 8]


def test_a_caption_of_several_lines_can_stay_whole(uneven):
    _, ids = next(iter(PairDataset(uneven, split_lines=False)))
    assert torch.equal(ids, CaptionTokenizer()("0 1"))


def test_an_input_without_pairs_is_an_error_and_not_an_endless_loop(uneven):
    with pytest.raises(UsageError, match="captions="):
        list(numbered(uneven, captions="json.text", samples_per_epoch=5))


def test_an_overlong_caption_names_its_sample(corpus):
    with pytest.raises(UsageError, match=r"00000\.tar, sample 0000000: .*truncate=True"):
        list(PairDataset(corpus, tokenizer=CaptionTokenizer(4)))


def test_a_cut_shard_is_named_and_can_be_left_out(uneven):
    (uneven / "1.tar").write_bytes((uneven / "1.tar").read_bytes()[:6000])
    with pytest.raises(ShardError, match=r"1\.tar: .*cut short.*exclude="):
        list(numbered(uneven))
    assert numbers_of(numbered(uneven, exclude="1.tar")) == [0, 1, *range(20, 30)]


def test_synthetic_pairs_are_seeded_and_shaped_like_real_ones(corpus):
    options = {
        "transform": ImageTransform(16, dtype=torch.float16),
        "tokenizer": CaptionTokenizer(20),
        "batch_size": 5,
        "samples_per_epoch": 10,
        "world_size": 2,
    }
    (real,) = PairDataset(corpus, rank=0, **options)
    (first,), (again,), (other,) = (
        PairDataset(synthetic=True, rank=r, **options) for r in (0, 0, 1)
    )
    assert [(t.shape, t.dtype) for t in first] == [(t.shape, t.dtype) for t in real]
    assert all(map(torch.equal, first, again))
    assert not any(map(torch.equal, first, other))
    assert len(first[0].unique(dim=0)) == 5


@pytest.mark.parametrize("options", [{"drop_last": True}, {"synthetic": True}, {"input": None}])
def test_settings_that_cannot_work_are_refused_at_once(uneven, options):
    with pytest.raises(UsageError):
        PairDataset(**{"input": uneven, **options})


def test_parquet_files_give_the_pairs_of_a_tar_and_resume(tmp_path):
    images = [picture(seed) for seed in range(12)]
    for part, rows in enumerate([range(5), range(5, 12)]):
        columns = {"image": [cell(images[n]) for n in rows], "caption": [str(n) for n in rows]}
        write_parquet(tmp_path / f"tables/{part}.parquet", columns, row_group_size=2)
        fields = [(n, "jpg", images[n]) for n in rows] + [(n, "txt", b"%d" % n) for n in rows]
        write_tar(tmp_path / f"tars/{part}.tar", {f"{n}.{f}": d for n, f, d in sorted(fields)})

    def fresh(folder):
        plain = {"transform": lambda image: image.tobytes(), "tokenizer": list}
        return PairDataset(tmp_path / folder, True, shuffle_buffer=3, **plain)

    first, second = fresh("tables"), fresh("tables")
    seen = list(islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == list(fresh("tars"))
    assert len(list(second)) == 12


def test_both_datasets_read_a_caption_alike_and_replace_no_byte(tmp_path):
    stored = ["café".encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "latin-1")]
    samples = {n: {"jpg": IMAGE, "txt": caption} for n, caption in enumerate(stored)}
    write_output(tmp_path, {"a.tar": samples})
    assert [sample["txt"] for sample in TokenDataset(tmp_path)] == [*["café"] * 3, b"caf\xe9"]
    pairs = PairDataset(tmp_path / "a.tar", transform=draw, tokenizer=list)
    assert [caption for _, caption in pairs] == ["café"] * 3
    assert pairs.skipped["no_caption"] == 1
