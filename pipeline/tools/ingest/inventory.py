"""What a source holds: its images, the captions of each, and whatever does not pair up."""

from __future__ import annotations

import io
import logging
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pipeline.errors import UsageError
from pipeline.images.decode import IMAGE_EXTENSIONS, is_image_field
from pipeline.storage import Storage, below, normalize, redact
from pipeline.tools.ingest.captions import naming, read_caption_file, read_sidecar
from pipeline.tools.ingest.columns import CaptionError, CaptionOptions, NoCaptionsError
from pipeline.tools.ingest.matching import fold, match_names, stem
from pipeline.tools.ingest.sources import Source

log = logging.getLogger(__name__)

Progress = Callable[[int, int, str], None]

METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


@dataclass(frozen=True)
class Inventory:
    captions: dict[str, list[str]]  # for every image, in order
    missing: list[str]  # named by a caption or a link, but not there
    ignored: list[str]  # neither images nor captions


@dataclass(frozen=True)
class CaptionFile:
    url: str
    name: str | None  # its path in the source, if it lies there
    captions: dict[str, list[str]]


def take_inventory(
    storage: Storage,
    source: Source,
    caption_urls: Sequence[str],
    options: CaptionOptions,
    progress: Progress,
) -> Inventory:
    """Without `caption_urls`, captions come from .txt and metadata files among the images."""
    visible = [name for name in source.files if not _is_hidden(name)]
    images = [name for name in visible if _has_image_extension(name)]
    # Downloads such as Conceptual Captions have no extensions. Being captioned makes them images.
    bare = [name for name in visible if "." not in posixpath.basename(name)]
    captions: dict[str, list[str]] = {name: [] for name in images}
    missing = dict.fromkeys(filter(_has_image_extension, source.broken_links))
    used: set[str | None] = set()

    if caption_urls:
        files = [_read_named(storage, source, url, options) for url in dict.fromkeys(caption_urls)]
    else:
        files = list(_read_metadata(source, visible, options))
        sidecars, orphans = _pair_sidecars(images, visible)
        for name, texts in _read_sidecars(source, list(sidecars), options, progress):
            for image in sidecars[name]:
                captions[image] += texts
        missing.update(dict.fromkeys(orphans))
        used.update(sidecars, orphans)

    for file in files:
        found = _match(file, images + bare, source.url)
        for name, texts in file.captions.items():
            if name in found:
                captions.setdefault(found[name], []).extend(texts)
            else:
                missing[name] = None
        used.add(file.name)

    if not captions:
        raise UsageError(
            f"{redact(source.url)} holds no images. Their names must end in one of "
            f"{', '.join(sorted(IMAGE_EXTENSIONS))}."
        )
    ignored = [name for name in visible if name not in captions and name not in used]
    return Inventory(dict(sorted(captions.items())), list(missing), ignored)


def _is_hidden(name: str) -> bool:
    parts = [part for part in name.split("/") if part != ".."]
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


def _has_image_extension(name: str) -> bool:
    return is_image_field(posixpath.splitext(name)[1])


def _read_named(storage: Storage, source: Source, url: str, options: CaptionOptions) -> CaptionFile:
    entry = storage.stat(url)
    name = below(source.url, normalize(url))
    if entry is None and name not in source.files:
        name = url
    if entry:
        file = storage.open(entry)
    elif name in source.files:
        file = io.BytesIO(source.read(name))
    else:
        raise UsageError(f"{redact(url)} is not a file. Give --captions the caption file's path.")
    with file, naming(redact(url)):
        return CaptionFile(redact(url), name, read_caption_file(file, options))


def _read_metadata(
    source: Source, visible: list[str], options: CaptionOptions
) -> Iterator[CaptionFile]:
    for name in visible:
        if posixpath.basename(name) not in METADATA_FILES:
            continue
        url = redact(source.files[name].url)
        with naming(url):
            try:
                captions = read_caption_file(io.BytesIO(source.read(name)), options)
            except NoCaptionsError as error:
                log.warning("%s is not used: it %s.", url, error)
            else:
                yield CaptionFile(url, name, captions)


def _match(file: CaptionFile, images: list[str], root: str) -> dict[str, str]:
    with naming(file.url):
        found = match_names(file.captions, images, root, posixpath.dirname(file.name or ""))
        if images and not found:
            raise CaptionError(
                f"names none of the images in {redact(root)}: its first name is "
                f"{next(iter(file.captions))!r}, and the first image is {images[0]!r}. "
                "Check that the two belong together, or pass another --image-column"
            )
    return found


def _pair_sidecars(images: list[str], visible: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The images of each a.txt or a.jpg.txt, and the text files that have none."""
    texts = [name for name in visible if name.lower().endswith(".txt")]
    by_stem = {stem(name): name for name in texts}
    sidecars = defaultdict(list)
    unpaired = []
    for image in images:
        if name := by_stem.get(image) or by_stem.get(stem(image)):
            sidecars[name].append(image)
        else:
            unpaired.append(image)
    by_stem = {fold(stem(name)): name for name in texts if name not in sidecars}
    for image in unpaired:
        if name := by_stem.get(fold(image)) or by_stem.get(fold(stem(image))):
            sidecars[name].append(image)
    return sidecars, [name for name in texts if sidecars and name not in sidecars]


def _read_sidecars(
    source: Source, names: list[str], options: CaptionOptions, progress: Progress
) -> Iterator[tuple[str, list[str]]]:
    for done, (name, data) in enumerate(zip(names, source.read_ahead(names), strict=True), 1):
        with naming(redact(source.files[name].url)):
            texts = read_sidecar(data, options)
        progress(done, len(names), f"{done:,} of {len(names):,} caption files")
        yield name, texts
