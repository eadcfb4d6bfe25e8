"""The public-domain and CC0 photographs that scikit-image installs, as samples and as shards."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.shards.write import ShardWriter
from pipeline.storage import Storage

_CAPTIONS = {
    "astronaut.png": "an astronaut beside a flag",
    "chelsea.png": "the face of a tabby cat",
    "coffee.png": "a cup of coffee on a red saucer",
    "rocket.jpg": "a rocket on its launch pad",
    "camera.png": "a man behind a camera on a tripod",
    "coins.png": "rows of ancient coins",
    "retina.jpg": "the retina of an eye",
    "hubble_deep_field.jpg": "distant galaxies",
    "ihc.png": "stained tissue under a microscope",
    "brick.png": "a brick wall",
    "grass.png": "grass",
    "gravel.png": "gravel",
}
_SAMPLES_IN_A_SHARD = 4


@dataclass(frozen=True)
class Photograph:
    key: str
    field: str
    data: bytes
    caption: str


def load_photographs() -> list[Photograph]:
    spec = find_spec("skimage")
    folder = Path(spec.origin).with_name("data") if spec and spec.origin else None
    paths = [folder / name for name in _CAPTIONS if folder and (folder / name).is_file()]
    if not paths:
        raise UsageError("The photographs come with scikit-image: pip install '.[demo]'.")
    return [Photograph(p.stem, p.suffix[1:], p.read_bytes(), _CAPTIONS[p.name]) for p in paths]


def write_shards(photographs: Sequence[Photograph], folder: Path) -> None:
    """A shard that is already right is left alone, so that a run still counts it as done."""
    for number, first in enumerate(range(0, len(photographs), _SAMPLES_IN_A_SHARD)):
        tar, path = io.BytesIO(), folder / f"{number:05d}.tar"
        with ShardWriter(tar) as writer:
            for each in photographs[first : first + _SAMPLES_IN_A_SHARD]:
                writer.add(each.key, {each.field: each.data, "txt": each.caption.encode()})
        if not path.exists() or path.read_bytes() != tar.getvalue():
            Storage().put(str(path), tar.getvalue())
