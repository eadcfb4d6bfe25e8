"""Small corpora of real images in real tars."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

SIZES = [(128, 128), (200, 150), (150, 200), (160, 128)]


def image_bytes(seed=0, size=(128, 128), format="JPEG"):
    cells = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC).save(buffer, format)
    return buffer.getvalue()


def tar_bytes(members, mode="w"):
    """`members` is a mapping or a list of (name, bytes) pairs."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, data in members.items() if hasattr(members, "items") else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write_tar(path, members, mode="w"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, mode))
    return path


def read_tar(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def read_samples(stream, **options):
    """The samples of a tar, by the product's own reader."""
    from pipeline.shards import formats
    from pipeline.shards.sample import InputFile, ReadOptions

    return formats.read_samples(InputFile("shard.tar", 0, stream), ReadOptions(**options))


def sample_members(shard, samples):
    members = {}
    for index in range(samples):
        key = f"{shard:03d}{index:04d}"
        members[f"{key}.jpg"] = image_bytes(shard * 10_000 + index, SIZES[index % len(SIZES)])
        members[f"{key}.txt"] = f"caption {key}".encode()
        members[f"{key}.json"] = json.dumps({"index": index}).encode()
    return members


def make_corpus(folder, shards=4, samples=6):
    for shard in range(shards):
        write_tar(Path(folder) / f"{shard:05d}.tar", sample_members(shard, samples))
    return Path(folder)


def shard_bytes(folder):
    """Every tar below a folder, by name."""
    return {str(p.relative_to(folder)): p.read_bytes() for p in sorted(Path(folder).rglob("*.tar"))}
