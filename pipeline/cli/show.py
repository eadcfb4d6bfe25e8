"""`shardtok show`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pipeline.cli.options import DecoderFlag, OutputArgument, open_output
from pipeline.cli.printing import JsonFlag, Lines, log, print_json, say_labelled
from pipeline.cli.saving import saver
from pipeline.errors import UsageError
from pipeline.wording import counted, size

if TYPE_CHECKING:
    from pipeline.tools.show.sequence import ShownSequence

MOST_CHARACTERS = 2000
"""Of a field. --json gives all of it."""
LOSS_MARKS = "⟦", "⟧"
_KEY_HELP = "A sample's key, or the number of a packed sequence. SHARD:KEY names the shard too."
_TOKENIZER_HELP = "For a pack: where its text tokenizer lies now. Default: where pack read it."


def show(
    output: OutputArgument,
    key: Annotated[str, Argument(metavar="KEY", help=_KEY_HELP)],
    shard: Annotated[
        str | None, Option(metavar="NAME", help="The shard to read, such as part/00007.tar.")
    ] = None,
    png: Annotated[
        str | None,
        Option(metavar="FILE", help="Draw the sample's image, its reconstruction and its tokens."),
    ] = None,
    model: DecoderFlag = None,
    text_tokenizer: Annotated[str | None, Option(metavar="MODEL", help=_TOKENIZER_HELP)] = None,
    json: JsonFlag = False,
) -> None:
    """Print one sample and what became of it, or one packed sequence as text.

    It finds the key in the sample tables, and reads only the shard that holds it.
    """
    from pipeline.output.manifest import read_manifest
    from pipeline.output.state import read_state
    from pipeline.tools.show.picture import draw_sample
    from pipeline.tools.show.sample import find_sample
    from pipeline.tools.show.sequence import find_sequence, load_detokenizer

    place, inputs = open_output(output)
    manifest = read_manifest(place, "tokens", "packed")
    is_pack = manifest.kind == "packed"
    if png and is_pack:
        raise UsageError(
            f"--png draws a sample, and {place} holds packed sequences. "
            f"Pass the output that it was packed from, {manifest.input_root}."
        )
    save = saver(place, "--png", png, (".png",)) if png else None
    state = read_state(place, manifest)
    if is_pack:
        detokenizer = load_detokenizer(manifest, text_tokenizer)
        sequence = find_sequence(state, key, shard, detokenizer)
        if detokenizer.problem:
            log.warning("Text is shown as ids: %s. Pass --text-tokenizer.", detokenizer.problem)
        values, lines = asdict(sequence), _sequence_lines(sequence)
    else:
        sample = find_sample(state, key, shard)
        values = sample.as_json() | {
            "png": save and save(draw_sample(state, sample, inputs, model))
        }
        lines = _sample_lines(values)
    if json:
        print_json({"output": str(place), **values})
    else:
        say_labelled(lines)


def _sample_lines(sample: Mapping[str, Any]) -> Lines:
    import numpy as np

    yield "shard", sample["shard"]
    yield "key", sample["key"]
    yield "status", sample["status"]
    if sample["reason"]:
        yield "reason", ": ".join(filter(None, [sample["reason"], sample["detail"]]))
    for image in sample["images"]:
        yield "image", ", ".join(_image_facts(image))
    for grid in sample["grids"]:
        shape = " × ".join(map(str, grid["shape"]))
        yield grid["name"], f"{shape}, from {grid['source']} under {grid['view']}"
        if "ids" in grid:
            yield "", np.array2string(np.array(grid["ids"]), threshold=64, max_line_width=90)
        else:
            yield "", "The means range from {:.3g} to {:.3g}.".format(*grid["range"])
    for name, field in sample["fields"].items():
        text = field["text"]
        if text is None:
            yield name, f"{size(field['bytes'])}, not text"
        elif (rest := len(text) - MOST_CHARACTERS) > 0:
            yield name, f"{text[:MOST_CHARACTERS]} … and {counted(rest, 'more character')}"
        else:
            yield name, text.rstrip("\r\n")
    if sample["png"]:
        yield "wrote", sample["png"]


def _image_facts(image: Mapping[str, Any]) -> Iterator[str]:
    if image["field"]:
        yield image["field"]
    if image["width"]:
        yield f"{image['width']} × {image['height']} pixels"
    if image["clip_score"] is not None:
        yield f"CLIP score {image['clip_score']:.4f}"
    if image["sha256"]:
        yield f"sha256 {image['sha256']}"


def _sequence_lines(sequence: ShownSequence) -> Lines:
    opening, closing = LOSS_MARKS
    yield "shard", sequence.shard
    yield "sequence", sequence.key
    samples = counted(len(sequence.samples), "sample")
    yield "length", f"{sequence.length:,} tokens: {samples}, and {sequence.padding:,} of padding"
    if sequence.loss_tokens is None:
        yield "loss", "not marked, because only --chat and --interleave store a loss mask"
    else:
        yield "loss", f"on the {counted(sequence.loss_tokens, 'token')} in {opening} {closing}"
    for sample in sequence.samples:
        yield (
            "sample",
            f"{sample.key}, {counted(sample.length, 'token')} from position {sample.start:,}",
        )
        texts = (f"{opening}{s.text}{closing}" if s.loss else s.text for s in sample.spans)
        yield "", "".join(texts)
