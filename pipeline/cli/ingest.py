"""`shardtok ingest`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pipeline.cli.options import given, with_flags
from pipeline.cli.printing import JsonFlag, print_json, progress_bar, say
from pipeline.tools.ingest.options import IngestOptions
from pipeline.wording import one_line

if TYPE_CHECKING:
    from pipeline.tools.ingest.sharding import Ingested

NAMES_SHOWN = 10


@with_flags(IngestOptions)
def ingest(
    images: Annotated[
        str, Argument(metavar="IMAGES", help="A folder tree or a zip of images, local or remote.")
    ],
    output: Annotated[str, Option(metavar="URL", help="The folder for the shards.")],
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Make input shards from a folder or a zip of images, and their captions.

    Image bytes are copied untouched. The same input gives the same shards, and a rerun writes only
    those that are missing.
    """
    from pipeline.tools.ingest.sharding import ingest_images

    with progress_bar("ingest") as progress:
        result = ingest_images(images, output, progress=progress, **given(flags))
    if json:
        counts = {kind: len(names) for kind, names in result.lists.items()}
        print_json(
            {
                "output": result.output,
                "shards": {"total": result.shards, "processed": result.shards_written},
                "samples": {"written": result.samples, **counts},
                **result.lists,
            }
        )
    else:
        _summarise(result, bool(flags["skip_uncaptioned"]))


def _summarise(result: Ingested, skip_uncaptioned: bool) -> None:
    from pipeline.tools.ingest.sharding import RECORD

    has_conversations = "incomplete" in result.lists
    skip_uncaptioned |= has_conversations
    kept = result.shards - result.shards_written
    say(f"Samples: {result.samples:,}")
    say(f"Shards: {result.shards:,}" + f" ({kept:,} from an earlier run)" * bool(kept))
    headings = {
        "missing": "Missing images",
        "uncaptioned": "Uncaptioned images, " + ("left out" if skip_uncaptioned else "kept"),
        "too_large": "Images over --max-member-mb, left out",
        "ignored": "Other files, left out",
        "incomplete": "Conversations with such an image, a video or sound, left out",
    }
    for kind, names in result.lists.items():
        if names:
            say(f"{headings[kind]}: {len(names):,}")
        for name in names[:NAMES_SHOWN]:
            say("  " + one_line(name))
        if len(names) > NAMES_SHOWN:
            say(f"  and {len(names) - NAMES_SHOWN:,} more, listed in {result.output}/{RECORD}")
    say(f"Next: shardtok run --input {shlex.quote(result.output)} --output URL")
    if result.text_only:
        say(f"Add --keep-text-only for the conversations without an image: {result.text_only:,}")
