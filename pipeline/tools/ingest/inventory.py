"""What a source holds: its samples, and whatever does not pair up."""

from __future__ import annotations

import io
import json
import logging
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from pipeline.errors import UsageError
from pipeline.storage import Storage, basename, below, normalize, redact
from pipeline.tools.ingest.captions import Captions, read_caption_file, read_sidecar
from pipeline.tools.ingest.columns import (
    CaptionError,
    NoCaptionsError,
    check_file_size,
    check_text_size,
)
from pipeline.tools.ingest.conversations import Conversation
from pipeline.tools.ingest.names import fold, match_names, match_names_below, path_from, stem
from pipeline.tools.ingest.options import IngestOptions
from pipeline.tools.ingest.source import ImageSource

log = logging.getLogger(__name__)

ShowProgress = Callable[[int, int, str], None]

METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


@dataclass(frozen=True, slots=True)
class PlannedSample:
    images: dict[str, str]
    """Their paths in the source, by the start of their fields."""
    json: bytes
    caption: str | None = None

    def text_fields(self) -> dict[str, bytes]:
        caption = {} if self.caption is None else {"txt": self.caption.encode()}
        return {**caption, "json": self.json}


@dataclass(frozen=True)
class Inventory:
    samples: list[PlannedSample]
    lists: dict[str, list[str]]
    """The names that are missing, uncaptioned, too_large or ignored; incomplete conversations."""


@dataclass(frozen=True)
class CaptionFile:
    url: str
    name: str | None  # its path in the source, if it lies there
    content: Captions | list[Conversation]

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.name or "")


@dataclass
class _Pairing:
    """The source's files, as they are given their captions or conversations."""

    source: ImageSource
    options: IngestOptions
    extensions: Collection[str]
    missing: dict[str, None] = field(default_factory=dict)
    used: set[str | None] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.visible = [name for name in self.source.files if not _is_hidden(name)]
        self.images = [name for name in self.visible if self._is_image(name)]
        # Downloads such as Conceptual Captions have no extensions. Being named makes them images.
        bare = [name for name in self.visible if "." not in posixpath.basename(name)]
        self.candidates = self.images + bare
        self.captions: Captions = {name: [] for name in self.images}
        self.missing.update(dict.fromkeys(filter(self._is_image, self.source.broken_links)))

    def add_sidecars(self, progress: ShowProgress) -> None:
        sidecars, orphans = _pair_sidecars(self.images, self.visible)
        for name, texts in _read_sidecars(self.source, list(sidecars), self.options, progress):
            for image in sidecars[name]:
                self.captions[image] += texts
        self.missing.update(dict.fromkeys(orphans))
        self.used.update(sidecars, orphans)

    def add_metadata(self) -> None:
        in_order = sorted(self.candidates)
        for file, captions in _read_metadata(self.source, self.visible, self.options):
            with _naming(file.url):
                own, found = match_names_below(captions, in_order, self._root, file.folder)
                _require_some(captions, own, found, "its folder")
            if in_order and not own:
                log.warning(
                    "%s has no image below its folder. To caption others, pass it as --captions.",
                    file.url,
                )
            self._add(file, captions, found, file.folder)

    def add_captions(self, file: CaptionFile, captions: Captions) -> None:
        self._add(file, captions, self._match(file, captions))

    def captioned_samples(self) -> Inventory:
        lists = self._lists()
        skipped = lists["uncaptioned"] if self.options.skip_uncaptioned else ()
        left_out = {*lists["too_large"], *skipped}
        kept = [name for name in sorted(self.captions) if name not in left_out]
        if not kept:
            raise UsageError(
                f"No image is left: {len(lists['uncaptioned']):,} have no caption, and "
                f"{len(lists['too_large']):,} are too large. Drop --skip-uncaptioned, or raise "
                "--max-member-mb."
            )
        return Inventory([_captioned(name, self.captions[name]) for name in kept], lists)

    def conversation_samples(self, files: Sequence[CaptionFile]) -> Inventory:
        """A record is a sample. It is left out whole if one of its images cannot be copied."""
        samples, incomplete = [], []
        named: set[str] = set()
        for file in files:
            if isinstance(file.content, dict):
                raise UsageError(
                    f"{file.url} has captions, and another --captions file has conversations. "
                    "Ingest each kind into a folder of its own."
                )
            names: Captions = {name: [] for each in file.content for name in each.images.values()}
            self._add(file, names, found := self._match(file, names))
            named.update(found.values())
            usable = {name: path for name, path in found.items() if not self._is_too_large(path)}
            for each in file.content:
                if each.has_other_media or not all(name in usable for name in each.images.values()):
                    incomplete.append(f"{basename(file.url)}: record {each.number}")
                else:
                    images = {prefix: usable[name] for prefix, name in each.images.items()}
                    samples.append(PlannedSample(images, each.record))
        lists = self._lists()
        if not samples:
            raise UsageError(
                "No conversation is left: each has a video or sound, or an image that is missing "
                f"({len(lists['missing']):,}) or over --max-member-mb "
                f"({len(lists['too_large']):,})."
            )
        unnamed = [name for name in lists["uncaptioned"] if name not in named]
        return Inventory(samples, lists | {"uncaptioned": unnamed, "incomplete": incomplete})

    @property
    def _root(self) -> str:
        return redact(self.source.url)

    def _is_image(self, name: str) -> bool:
        return posixpath.splitext(name)[1][1:].lower() in self.extensions

    def _is_too_large(self, name: str) -> bool:
        return self.source.files[name].size > round(self.options.max_member_mb * 1e6)

    def _match(self, file: CaptionFile, names: Captions) -> dict[str, str]:
        with _naming(file.url):
            found = match_names(names, self.candidates, self._root, file.folder)
            _require_some(names, self.candidates, found, self._root)
        return found

    def _add(
        self, file: CaptionFile, captions: Captions, found: dict[str, str], folder: str = ""
    ) -> None:
        for name, texts in captions.items():
            if name in found:
                self.captions.setdefault(found[name], []).extend(texts)
            else:
                self.missing[redact(path_from(folder, name))] = None
        self.used.add(file.name)

    def _lists(self) -> dict[str, list[str]]:
        if not self.captions:
            raise UsageError(
                f"{self._root} holds no images. Their names must end in one of "
                f"{', '.join(sorted(self.extensions))}."
            )
        images = sorted(self.captions)
        return {
            "missing": list(self.missing),
            "uncaptioned": [name for name in images if not self.captions[name]],
            "too_large": list(filter(self._is_too_large, images)),
            "ignored": [n for n in self.visible if n not in self.captions and n not in self.used],
        }


def take_inventory(
    storage: Storage,
    source: ImageSource,
    options: IngestOptions,
    progress: ShowProgress,
    extensions: Collection[str],
) -> Inventory:
    """Without `--captions`, captions come from .txt and metadata files among the images."""
    pairing = _Pairing(source, options, extensions)
    files = [_read_named(storage, source, url, options) for url in dict.fromkeys(options.captions)]
    if not files:
        pairing.add_sidecars(progress)
        pairing.add_metadata()
    for file in files:
        if isinstance(file.content, list):
            return pairing.conversation_samples(files)
        pairing.add_captions(file, file.content)
    return pairing.captioned_samples()


def _require_some(
    names: Captions, images: Sequence[str], found: dict[str, str], place: str
) -> None:
    if names and images and not found:
        raise CaptionError(
            f"names none of the images in {place}: its first name is "
            f"{redact(next(iter(names)))!r}, and the first image is {images[0]!r}. "
            "Check that the two belong together, or pass another --image-column"
        )


def _captioned(image: str, captions: list[str]) -> PlannedSample:
    # A name that is not UTF-8 holds lone surrogates, which become JSON escapes here.
    details = {"original_name": image, "captions": captions}
    encoded = json.dumps(details, ensure_ascii=False).encode(errors="backslashreplace")
    return PlannedSample({"": image}, encoded, captions[0] if captions else None)


def _is_hidden(name: str) -> bool:
    parts = [part for part in name.split("/") if part != ".."]
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


@contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except CaptionError as error:
        raise UsageError(f"{redact(url)} {redact(str(error))}.") from None


def _read_named(
    storage: Storage, source: ImageSource, url: str, options: IngestOptions
) -> CaptionFile:
    entry = storage.stat(url)
    name = below(source.url, normalize(url))
    if entry is None and name not in source.files:
        name = url
    with _naming(url):
        if entry:
            with storage.open(entry) as file:
                content = read_caption_file(file, entry.size, options)
        elif name in source.files:
            content = _read_in_source(source, name, options)
        else:
            raise CaptionError("is not a file. Give --captions the caption file's path")
    return CaptionFile(redact(url), name, content)


def _read_in_source(
    source: ImageSource, name: str, options: IngestOptions
) -> Captions | list[Conversation]:
    check_file_size(size := source.files[name].size)
    return read_caption_file(io.BytesIO(source.read(name)), size, options)


def _read_metadata(
    source: ImageSource, visible: list[str], options: IngestOptions
) -> Iterator[tuple[CaptionFile, Captions]]:
    for name in visible:
        if posixpath.basename(name) not in METADATA_FILES:
            continue
        url = redact(source.files[name].url)
        with _naming(url):
            try:
                content = _read_in_source(source, name, options)
                if isinstance(content, list):
                    raise NoCaptionsError("has conversations. To take them, pass it as --captions")
            except NoCaptionsError as error:
                log.warning("%s is not used: it %s.", url, error)
                continue
        yield CaptionFile(url, name, content), content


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
    source: ImageSource, names: list[str], options: IngestOptions, progress: ShowProgress
) -> Iterator[tuple[str, list[str]]]:
    with _naming(source.url):
        for name in names:
            check_text_size(source.files[name].size, name)
        check_file_size(sum(source.files[name].size for name in names))
    for done, (name, data) in enumerate(zip(names, source.read_ahead(names), strict=True), 1):
        with _naming(source.files[name].url):
            texts = read_sidecar(data, options)
        progress(done, len(names), f"{done:,} of {len(names):,} caption files")
        yield name, texts
