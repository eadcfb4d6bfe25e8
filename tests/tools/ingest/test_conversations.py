"""LLaVA's JSON beside a folder of images gives a sample for each record."""

import json

import pytest

from pipeline.errors import UsageError
from pipeline.tools.ingest.sharding import ingest_images
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, shard_bytes

IMAGES = {"coco/a.jpg": image_bytes(0), "gqa/b.PNG": image_bytes(1, format="PNG"), "c.jpg": b"x"}
TURNS = [
    {"from": "human", "value": "<image>\n What is this? \r\n"},
    {"from": "gpt", "value": "一只小猫, half \ud83d"},
]
RECORDS = [
    {"id": "007", "image": "coco/a.jpg", "conversations": TURNS, "meta": {"score": 0.5}},
    {"id": "007", "model": "", "conversations": TURNS},
    {"id": 3, "image": ["gqa/b.PNG", "coco/a.jpg", "coco/a.jpg"], "conversations": TURNS},
    {"id": 4, "image": ["coco/a.jpg", "coco/lost.jpg"], "conversations": TURNS},
    {"id": 5, "video": "clip.mp4", "conversations": TURNS},
    {"id": 6, "image": None, "conversations": TURNS},
    {"id": 7, "images": [None, "gqa/b.PNG"], "conversations": TURNS},
]


@pytest.fixture
def photos(tmp_path):
    for name, data in IMAGES.items():
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / name).write_bytes(data)
    return tmp_path / "images"


@pytest.fixture
def save(tmp_path):
    def write(records, name="llava.json"):
        lines = "\n".join(map(json.dumps, records))
        (tmp_path / name).write_text(lines if name.endswith("l") else json.dumps(records, indent=1))
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", ["llava.json", "llava.jsonl"])
def test_each_record_is_kept_whole_with_its_images_in_order(photos, out, save, name):
    arguments = "ingest", photos, "--output", out, "--captions", save(RECORDS, name)
    done = shardtok_here(*arguments, "--json").json
    assert (done["samples"]["written"], done["samples"]["incomplete"]) == (5, 2)
    assert (done["missing"], done["uncaptioned"], done["incomplete"]) == (
        ["coco/lost.jpg"],
        ["c.jpg"],
        [f"{name}: record 4", f"{name}: record 5"],
    )
    members = read_tar(out / "00000.tar")
    records = [json.loads(members.pop(f"00000000{number}.json")) for number in range(5)]
    assert records == RECORDS[:3] + RECORDS[5:]
    assert members == {
        "000000000.jpg": IMAGES["coco/a.jpg"],
        "000000002.0.png": IMAGES["gqa/b.PNG"],
        "000000002.1.jpg": IMAGES["coco/a.jpg"],
        "000000002.2.jpg": IMAGES["coco/a.jpg"],
        "000000004.1.png": IMAGES["gqa/b.PNG"],
    }
    again = shardtok_here(*arguments).stdout
    assert "(1 from an earlier run)" in again and "without an image: 2" in again


def test_run_gives_each_image_of_a_record_its_ids(photos, out, save, job, tmp_path):
    ingest_images(photos, tmp_path / "shards", captions=save([RECORDS[0], RECORDS[2]]))
    assert job(input=tmp_path / "shards").exit_status == 0
    members = read_tar(out / "00000.tar")
    assert json.loads(members["000000001.json"]) == RECORDS[2]
    assert members["000000001.2.tokens.npy"] == members["000000000.tokens.npy"]
    assert members["000000001.0.tokens.npy"] != members["000000000.tokens.npy"]


def test_an_edited_turn_is_another_ingest(photos, out, save):
    ingest_images(photos, out, captions=save(RECORDS))
    with pytest.raises(UsageError, match="--overwrite"):
        ingest_images(photos, out, captions=save([*RECORDS[:-1], {**RECORDS[-1], "id": 8}]))


def test_a_record_with_too_large_an_image_is_left_out_whole(photos, out, save):
    records = [{"image": ["c.jpg", "coco/a.jpg"], "messages": TURNS}, {"image": "c.jpg"}]
    result = ingest_images(photos, out, captions=save(records), max_member_mb=1e-5)
    assert (result.lists["too_large"][0], result.lists["incomplete"]) == (
        "coco/a.jpg",
        ["llava.json: record 1"],
    )
    assert list(read_tar(out / "00000.tar")) == ["000000000.jpg", "000000000.json"]


def test_records_with_captions_stay_captions_unless_the_turns_are_named(photos, out, save):
    record = {**RECORDS[0], "caption": "a cat"}
    arguments = "ingest", photos, "--output", out, "--captions", save([record])
    assert "--caption-column conversations" in shardtok_here(*arguments).stderr
    assert read_tar(out / "00000.tar")["000000001.txt"] == b"a cat"
    shardtok_here(*arguments, "--caption-column", "conversations", "--overwrite")
    assert json.loads(read_tar(out / "00000.tar")["000000000.json"]) == record


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": "other/z.jpg"}, "names none of the images"),
        ({"image": {"bytes": "..."}}, "no path or list of paths"),
        ({"images": ["c.jpg"]}, "both 'image' and 'images' in record 1"),
        ({"image": ["c.jpg"] * 1001}, "over 1,000 images"),
        ({"meta": json.loads("[" * 32 + "]" * 32)}, "more than 32 deep"),
        ({"video": "a.mp4"}, "No conversation is left"),
    ],
)
def test_a_faulty_record_gets_its_cause(photos, out, save, change, cause):
    with pytest.raises(UsageError, match=cause):
        ingest_images(photos, out, captions=save([RECORDS[0] | change]))
    assert not shard_bytes(out)


def test_an_unknown_key_for_the_images_is_asked_for(photos, out, save):
    file = save([{"Bild": "c.jpg", "conversations": TURNS}])
    with pytest.raises(UsageError, match="--image-column"):
        ingest_images(photos, out, captions=file)
    assert ingest_images(photos, out, captions=file, image_column="bild").text_only == 0


@pytest.mark.parametrize("order", [1, -1])
def test_captions_and_conversations_are_not_mixed(photos, out, save, order):
    files = [save(RECORDS), save([{"file": "c.jpg", "text": "cat"}], "captions.json")]
    with pytest.raises(UsageError, match=r"captions\.json has captions"):
        ingest_images(photos, out, captions=files[::order])
