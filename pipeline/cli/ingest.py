"""`shardtok ingest`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pipeline.cli.printing import JsonFlag, print_json, progress_bar, say

if TYPE_CHECKING:
    from pipeline.tools.ingest.sharding import Ingested

NAMES_SHOWN = 10


def ingest(
    images: Annotated[
        str, Argument(metavar="IMAGES", help="A folder tree or a zip of images, local or remote.")
    ],
    output: Annotated[str, Option(metavar="URL", help="The folder for the shards.")],
    captions: Annotated[
        list[str] | None,
        Option(
            metavar="FILE",
            help="A caption file: TSV, CSV, JSON Lines, COCO's JSON or Parquet. Repeatable. "
            "Without it, .txt files and metadata.jsonl among the images are used.",
        ),
    ] = None,
    shard_size: Annotated[int, Option(metavar="N", min=1, help="Samples in a shard.")] = 1000,
    image_column: Annotated[
        str | None, Option(metavar="NAME", help="The column of image names, or its number from 1.")
    ] = None,
    caption_column: Annotated[
        str | None, Option(metavar="NAME", help="The column of captions, or its number from 1.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="For captions that are not Unicode, as cp1252.")
    ] = None,
    caption_per_line: Annotated[
        bool, Option("--caption-per-line", help="Each line of a .txt file is a caption of its own.")
    ] = False,
    skip_uncaptioned: Annotated[
        bool, Option("--skip-uncaptioned", help="Leave out images that have no caption.")
    ] = False,
    max_member_mb: Annotated[
        float, Option(metavar="MB", min=0, max=8000, help="Leave out larger image files.")
    ] = 256,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the shards of an earlier, different ingest.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Make input shards from a folder or a zip of images, and their captions.

    Image bytes are copied untouched. The same input gives the same shards, and a rerun writes only
    those that are missing.
    """
    from pipeline.tools.ingest.columns import CaptionOptions
    from pipeline.tools.ingest.sharding import ingest_images

    with progress_bar("ingest") as progress:
        result = ingest_images(
            images,
            output,
            caption_files=captions or (),
            options=CaptionOptions(image_column, caption_column, encoding, caption_per_line),
            shard_size=shard_size,
            max_member_bytes=round(max_member_mb * 1e6),
            skip_uncaptioned=skip_uncaptioned,
            overwrite=overwrite,
            progress=progress,
        )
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
        _summarise(result, skip_uncaptioned)


def _summarise(result: Ingested, skip_uncaptioned: bool) -> None:
    from pipeline.tools.ingest.destination import RECORD

    kept = result.shards - result.shards_written
    say(f"Samples: {result.samples:,}")
    say(f"Shards: {result.shards:,}" + f" ({kept:,} from an earlier run)" * bool(kept))
    headings = {
        "missing": "Missing images",
        "uncaptioned": "Uncaptioned images, " + ("left out" if skip_uncaptioned else "kept"),
        "too_large": "Images over --max-member-mb, left out",
        "ignored": "Other files, left out",
    }
    for kind, names in result.lists.items():
        if names:
            say(f"{headings[kind]}: {len(names):,}")
        for name in names[:NAMES_SHOWN]:
            say(f"  {name}")
        if len(names) > NAMES_SHOWN:
            say(f"  and {len(names) - NAMES_SHOWN:,} more, listed in {result.output}/{RECORD}")
    say(f"Next: shardtok run --input {shlex.quote(result.output)} --output URL")
