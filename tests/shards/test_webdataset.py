"""Sound shards of every kind give their samples."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import subprocess
import tarfile

import pytest

from pipeline.errors import ShardError
from pipeline.shards.compression import zstd
from pipeline.shards.sample import Sample
from tests.support.corpus import read_samples, tar_bytes
from tests.support.pictures import run_capped

MEMBERS = {"a.jpg": b"one" * 300, "a.txt": b"", "b.left.JPG": b"x" * 512, "b._notes": b"two"}
SAMPLES = [
    Sample("a", {"jpg": b"one" * 300, "txt": b""}),
    Sample("b", {"left.JPG": b"x" * 512, "_notes": b"two"}),
]


def read(data, **options):
    return list(read_samples(io.BytesIO(data), **options))


def outline(data, **options):
    return [
        (sample.key, (sample.problem.reason, sample.problem.field) if sample.problem else None)
        for sample in read(data, **options)
    ]


def archive(members, format=tarfile.PAX_FORMAT, **options):
    """A member is a name, which is also its content, or a name and a type."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, **options) as tar:
        for member in members:
            name, kind = (member, tarfile.REGTYPE) if isinstance(member, str) else member
            data = os.fsencode(name) if kind == tarfile.REGTYPE else b""
            info = tarfile.TarInfo(name)
            info.type, info.size, info.mtime = kind, len(data), 1.5
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress]
)
def test_compression_is_found_from_the_bytes_also_in_several_streams(compress):
    data = tar_bytes(MEMBERS)
    assert read(compress(data)) == SAMPLES
    assert read(compress(data[:700]) + compress(data[700:])) == SAMPLES


def test_zstd_may_start_with_a_skippable_frame():
    assert read(b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd.compress(tar_bytes(MEMBERS))) == SAMPLES


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_stream_needs_only_read_and_may_give_few_bytes(compress):
    source = io.BytesIO(compress(tar_bytes(MEMBERS)))

    class Trickle:
        def read(self, size):
            return source.read(min(size, 3))

    assert list(read_samples(Trickle())) == SAMPLES


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize(
    "key",
    [
        "BZh9",
        "./a",
        "v1.2/a",
        "d" * 120 + "/a",
        "照片/é",
        "caf\udce9",
        "../../a",
        "/etc/a",
        "a b\n",
    ],
)
def test_the_key_runs_to_the_first_dot_of_the_base_name_and_stays_as_it_is(format, key):
    name = f"{key}.seg.png"
    assert read(archive([name], format)) == [Sample(key, {"seg.png": os.fsencode(name)})]


def test_global_headers_and_sizes_in_base_256_are_read():
    data = bytearray(archive(["a.txt"], tarfile.GNU_FORMAT))
    data[124:136] = b"\x80" + (5).to_bytes(11)
    data[148:156] = b"%06o\0 " % tarfile.calc_chksums(data[:512])[0]
    expected = [Sample("a", {"txt": b"a.txt"})]
    assert read(data) == read(archive(["a.txt"], pax_headers={"comment": "git"})) == expected


def test_what_belongs_to_no_sample_is_ignored_even_inside_one():
    noise = ["._a.jpg", "d/._a.jpg", "d/.DS_Store", "README", "v1.0/README", "__a.txt__"]
    noise += [("a.d", tarfile.DIRTYPE), ("a.p", tarfile.FIFOTYPE)]
    assert read(archive(["a.jpg", *noise, "a.txt"])) == read(archive(["a.jpg", "a.txt"]))


def test_every_sample_with_a_link_in_place_of_a_file_is_accounted_for():
    links = [("b.txt", tarfile.LNKTYPE), ("c.jpg", tarfile.LNKTYPE), ("d.jpg", tarfile.SYMTYPE)]
    links += [("e.cls", tarfile.LNKTYPE)]
    assert outline(archive(["a.jpg", "a.txt", "b.jpg", *links, "e.jpg"])) == [
        ("a", None),
        ("b", ("unreadable_member", "txt")),
        ("c", ("unreadable_member", "jpg")),
        ("d", ("unreadable_member", "jpg")),
        ("e", ("unreadable_member", "cls")),
    ]


def test_a_symbolic_link_beside_a_samples_files_is_ignored_with_a_warning(caplog):
    assert outline(archive(["a.jpg", ("a.png", tarfile.SYMTYPE)])) == [("a", None)]
    assert "shard.tar: ignored 1 link" in caplog.text


def test_links_and_metadata_of_other_keys_do_not_part_a_sample():
    others = [("y.jpg", tarfile.SYMTYPE), "__meta__/a.txt", ("z.jpg", tarfile.LNKTYPE)]
    first, *rest = read(archive(["a.jpg", *others, "a.txt"]))
    assert [first] == read(archive(["a.jpg", "a.txt"]))
    assert [sample.key for sample in rest] == ["y", "__meta__/a", "z"]


def test_samples_under_an_underscored_folder_keep_their_order():
    keys = ["a", *(f"__background__/{number}" for number in range(40)), "b"]
    samples = read(archive([f"{key}.{field}" for key in keys for field in ("jpg", "txt")]))
    assert [(each.key, *each.fields) for each in samples] == [(key, "jpg", "txt") for key in keys]


@pytest.mark.parametrize("again", ["a.txt", "a.TXT", "./a.txt"])
def test_a_repeated_field_is_a_duplicate_key(again):
    assert outline(archive(["a.jpg", "a.txt", again, "b.jpg"])) == [
        ("a", ("duplicate_key", again[-3:])),
        ("b", None),
    ]


def test_a_key_that_comes_again_with_the_same_fields_is_a_duplicate_key():
    assert outline(archive(["a.jpg", "a.txt", "b.jpg", "a.jpg", "a.txt"])) == [
        ("a", None),
        ("b", None),
        ("a", ("duplicate_key", "jpg")),
    ]


@pytest.mark.parametrize("allow_truncated", [False, True])
@pytest.mark.parametrize(
    "names", [["a.jpg", "b.jpg", "a.txt"], ["./a.txt", "./b.jpg", "./b.txt", "a.jpg", "c.jpg"]]
)
def test_members_that_lie_apart_fail_the_shard_and_say_how_to_mend_it(names, allow_truncated):
    with pytest.raises(ShardError, match=r"--sort=name.*scattered_samples"):
        read(archive(names), allow_truncated=allow_truncated)


def test_the_member_limit_is_exact_and_costs_only_its_sample():
    data = tar_bytes(MEMBERS)
    assert outline(data, max_member_bytes=900) == [("a", None), ("b", None)]
    assert outline(data, max_member_bytes=899) == [("a", ("too_large", "jpg")), ("b", None)]


def test_many_members_under_one_key_are_limited_together():
    data = tar_bytes({f"a.{number}.jpg": bytes(100) for number in range(6)})
    assert outline(data, max_member_bytes=100) == [("a", ("too_large", "4.jpg"))]


def test_huge_members_and_headers_are_dealt_with_in_little_memory(tmp_path):
    size = 257 * 2**20
    for name, kind in (("member", tarfile.REGTYPE), ("header", tarfile.XHDTYPE)):
        huge = tarfile.TarInfo("a.jpg")
        huge.size, huge.type = size, kind
        parts = [huge.tobuf(), bytes(2**20), tar_bytes({"b.jpg": b"small"})]
        first, zeros, last = map(zstd.compress, parts)
        (tmp_path / name).write_bytes(first + zeros * 257 + last)
    printed = run_capped(
        "from pipeline.errors import ShardError; from tests.support.corpus import read_samples",
        """
        for path in sys.argv[1:]:
            try:
                for sample in read_samples(open(path, "rb")):
                    print(sample.problem.reason if sample.problem else sample.key)
            except ShardError as error:
                print(error.reason)
        """,
        30,
        tmp_path / "member",
        tmp_path / "header",
    )
    assert printed == ["too_large", "b", "corrupt_shard"]


@pytest.mark.parametrize("format", ["gnu", "posix", "ustar", "v7"])
def test_the_tar_programs_archives_are_read(tmp_path, format):
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("GNU tar is not installed")
    for name, data in MEMBERS.items():
        (tmp_path / name).write_bytes(data)
    command = ["tar", "-c", f"--format={format}", *MEMBERS]
    assert read(subprocess.check_output(command, cwd=tmp_path)) == SAMPLES
    if format in ("gnu", "posix"):
        with open(tmp_path / "0.npy", "wb") as holes:
            for number in range(1, 30):
                os.pwrite(holes.fileno(), b"x", number << 16)
        data = subprocess.check_output([*command[:3], "--sparse", "0.npy", "a.jpg"], cwd=tmp_path)
        assert outline(data) == [("0", ("unreadable_member", "npy")), ("a", None)]
