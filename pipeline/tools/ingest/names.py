"""Finds the file that a caption file means by each name. A doubt is an error, never a guess."""

from __future__ import annotations

import logging
import posixpath
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache

from pipeline.storage import redact
from pipeline.tools.ingest.columns import CaptionError

log = logging.getLogger(__name__)


def fold(path: str) -> str:
    """As Windows and macOS compare names."""
    return unicodedata.normalize("NFC", path).casefold()


def stem(path: str) -> str:
    return posixpath.splitext(path)[0]


# Each is a spelling of the name and a spelling of the file, from the strictest.
SPELLINGS: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
    (str, str),
    (fold, fold),
    (fold, lambda path: fold(stem(path))),
)


def match_names(
    names: Collection[str],
    images: Sequence[str],
    root: str,
    folder: str = "",
    *,
    is_shared: bool = False,
) -> dict[str, str]:
    """Maps names to `images`, which are paths below `root`. Names without a file are left out.

    `folder` is where the caption file lies, if that is below `root`. With `is_shared`, `root` has
    other images too, so a name in another folder may mean one of those.
    """
    index = _Index(images, root)
    found: dict[str, str] = {}
    if folder:
        # A file that describes its own folder does not mean a namesake in the next one.
        beside = ((name, index.find_at(_clean(posixpath.join(folder, name)))) for name in names)
        if found := {name: image for name, image in beside if image}:
            return found
    moved: dict[str, tuple[int, str]] = {}
    for name in names:
        path = _clean(name)
        if image := index.find_at(path) or index.find_ending_with(path):
            found[name] = image
        elif match := index.find_below_prefix(path):
            is_same_place, agreement, image = match
            if is_same_place:
                found[name] = image
            elif agreement or not is_shared:
                moved[name] = agreement, image
    # Where some names fit as they are, a name in another folder means another file.
    return found or _match_moved(moved, root)


def match_names_below(
    names: Collection[str], images: Sequence[str], root: str, folder: str
) -> tuple[Sequence[str], dict[str, str]]:
    """The images below `folder`, and `match_names` for these alone. `images` are in order."""
    if not folder:
        return images, match_names(names, images, root)
    own = images[bisect_left(images, f"{folder}/") : bisect_left(images, f"{folder}0")]
    if is_shared := len(own) < len(images):
        names = [
            name
            for name in names
            if not _clean(name).startswith("../")
            or path_from(folder, name).startswith(f"{folder}/")
        ]
    return own, match_names(names, own, root, folder, is_shared=is_shared)


def path_from(folder: str, name: str) -> str:
    """The path that a name in a file in `folder` has from the top."""
    is_whole = not folder or "://" in name or _clean(name).startswith(f"{folder}/")
    return name if is_whole else _clean(posixpath.join(folder, name))


def _match_moved(moved: dict[str, tuple[int, str]], root: str) -> dict[str, str]:
    """Names that were written elsewhere: of /old/train/1.jpg and /old/val/1.jpg, one is ours."""
    best = max((agreement for agreement, _ in moved.values()), default=0)
    found = {name: image for name, (agreement, image) in moved.items() if agreement == best}
    claims: dict[str, str] = {}
    for name, image in found.items():
        rival = claims.setdefault(image, name)
        if fold(_clean(rival)) != fold(_clean(name)):
            raise CaptionError(
                f"names both {rival} and {name}, and either could mean the image {image}. "
                "Ingest the folder that its paths start from"
            )
    if found:
        name, image = next(iter(found.items()))
        log.info(
            "The captions' paths start elsewhere: %s is taken to mean %s.", redact(name), image
        )
    return found


class _Index:
    def __init__(self, images: Sequence[str], root: str) -> None:
        self._images = images
        # A zip often wraps everything in one folder, which its captions know nothing of.
        self._top = posixpath.commonpath([posixpath.dirname(i).lstrip("/") for i in images] or [""])
        self._above = fold(posixpath.join(root, self._top)).rstrip("/").split("/")
        self._table = cache(self._build_table)

    def find_at(self, path: str) -> str | None:
        return self._look_up(path, with_tails=False)

    def find_ending_with(self, path: str) -> str | None:
        return self._look_up(path, with_tails=True)

    def find_below_prefix(self, path: str) -> tuple[bool, int, str] | None:
        """The image that this path ends with, and how well the rest fits where the images lie."""
        parts = path.split("/")
        for cut in range(1, len(parts)):
            if image := self.find_at("/".join(filter(None, [self._top, *parts[cut:]]))):
                prefix = [fold(part) for part in parts[:cut] if part != ".."]
                agreement = len(posixpath.commonprefix([prefix[::-1], self._above[::-1]]))
                return agreement == len(prefix), agreement, image
        return None

    def _look_up(self, path: str, *, with_tails: bool) -> str | None:
        for spell_name, spell_file in SPELLINGS:
            match self._table(spell_file, with_tails).get(spell_name(path), []):
                case [image]:
                    return image
                case [first, second, *_]:
                    raise CaptionError(
                        f"names {path}, which could mean {first} or {second}. "
                        "Ingest one folder at a time, or give whole paths in the caption file"
                    )
        return None

    def _build_table(self, spell: Callable[[str], str], with_tails: bool) -> dict[str, list[str]]:
        table = defaultdict(list)
        for image in self._images:
            parts = spell(image).split("/")
            for cut in range(len(parts) if with_tails else 1):
                table["/".join(parts[cut:])].append(image)
        return table


def _clean(name: str) -> str:
    head, scheme, path = name.replace("\\", "/").rpartition("://")
    return head + scheme + posixpath.normpath(path)
