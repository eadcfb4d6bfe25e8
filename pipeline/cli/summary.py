"""A summary in words: totals, what went wrong, and where the time went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from pipeline.cli.printing import say
from pipeline.images.formats.reader import CODECS_ADVICE
from pipeline.output.summary import Summary
from pipeline.wording import counted, duration, one_line, some

FREQUENT_OVERFLOW = 0.01

_NOTES = {
    "no_caption": ("sample", "without a caption, kept without a score"),
    "several_pages": (
        "TIFF file",
        "with several pages, of which the first was taken; --pages all takes every page",
    ),
    "text_only": ("sample", "kept without an image"),
    "unclear_caption": (
        "shard",
        "had several columns that could be the caption. All went into the field json; "
        "--caption-column names the one for txt",
    ),
    "cut_short": ("shard", "cut short, of which the whole samples before the cut were kept"),
    "widened": ("image", "overflowed in half precision, and had to be encoded again in float32"),
    "splits": ("split", "of a batch for lack of memory; a lower --token-budget avoids that"),
}
_STAGES = ("storage", "decode", "clip", "device", "write")


def print_summary(summary: Summary) -> None:
    for line in summary_lines(summary):
        say(line)


def summary_lines(summary: Summary) -> Iterator[str]:
    for label, lines in (
        ("output", [summary.output]),
        ("shards", _shards(summary)),
        ("samples", [_listed(summary.samples)]),
        ("tokens", [f"{summary.tokens:,}"]),
        ("failed", _failures(summary)),
        ("skipped", _skips(summary)),
        ("dropped", _drops(summary)),
        ("filtered", [_listed(summary.reasons("filtered"))]),
        ("time", _time(summary)),
        ("note", _notes(summary)),
        ("warning", _warnings(summary)),
    ):
        for number, line in enumerate(filter(None, lines)):
            yield f"{'' if number else label:<10}{one_line(line)}"


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _shards(summary: Summary) -> Iterator[str]:
    shards = summary.shards
    line = f"{shards['done']:,} of {shards['total']:,} done"
    if summary.this_run:
        line += f" ({shards['processed']:,} by this run)"
    rest = _listed({name: shards[name] for name in ("failed", "pending") if shards[name]})
    yield f"{line}, {rest}" if rest else line


def _failures(summary: Summary) -> Iterator[str]:
    by_reason = defaultdict(list)
    for failure in summary.failed:
        by_reason[failure["reason"]].append(failure)
    for reason, failures in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        first = failures[0]
        yield f"{len(failures):,} {reason}, such as {first['shard']}: {first['detail']}"


def _skips(summary: Summary) -> Iterator[str]:
    for reason, count in summary.reasons("skipped").items():
        row = summary.skip_examples.get(reason)
        example = f", such as {row['key']} in {row['shard']}: {row['detail']}" if row else ""
        yield f"{count:,} {reason}{example}"


def _drops(summary: Summary) -> Iterator[str]:
    if count := summary.counts["dropped_images"]:
        yield f"{counted(count, 'image')} of written samples: {_listed(summary.reasons('dropped'))}"


def _time(summary: Summary) -> Iterator[str]:
    seconds = summary.run_seconds if summary.this_run else summary.seconds
    stages = [f"{stage} {duration(seconds[stage])}" for stage in _STAGES if stage in seconds]
    if not stages:
        return
    if summary.this_run:
        line, images = f"{duration(seconds['wall'])} in all", summary.this_run.get("images")
        if "start_up" in seconds:
            line += f", {duration(seconds['start_up'])} of it to start"
        if images and (busy := summary.device_busy):
            line += f"; at work, {images / seconds['active']:,.1f} images a second for each worker"
            line += f", with the device {busy:.0%} busy"
        yield line
    yield f"summed over threads and workers: {', '.join(stages)}"
    yield summary.advice or ""


def _notes(summary: Summary) -> Iterator[str]:
    for name, (noun, words) in _NOTES.items():
        if summary.counts[name]:
            yield f"{counted(summary.counts[name], noun)} {words}."
    if reused := summary.this_run.get("reused"):
        yield f"This run reused the ids of {counted(reused, 'image')}."
    for option, unmatched in summary.unmatched.items():
        if count := unmatched["count"]:
            examples = ", ".join(map(repr, unmatched["examples"]))
            yield f"Entries of --{option} that matched no sample: {count:,}, such as {examples}."
    if gone := summary.input_gone:
        yield (
            f"The input of {counted(len(gone), 'shard')} was removed, such as {gone[0]}. "
            "The output stays, unless a run has --prune."
        )


def _warnings(summary: Summary) -> Iterator[str]:
    for name, values in summary.settings.items():
        if len(values) > 1 and not name.endswith(("threads", "resize")):
            mix = ", ".join(
                f"{value} ({counted(shards, 'shard')})" for value, shards in values.items()
            )
            yield f"Shards differ in {name}: {mix}."
    if summary.counts["widened"] > FREQUENT_OVERFLOW * summary.counts["images"]:
        wider = "bf16" if "fp16" in summary.settings.get("precision", {}) else "fp32"
        yield f"Many images overflow, and encoding them twice is slow. Pass --precision {wider}."
    if summary.counts["filtered"] and not summary.counts["written"]:
        yield "Every readable sample was filtered, so the output is empty. Check the filters."
    if count := summary.counts["needs_codecs"]:
        yield f"{counted(count, 'image')} in HEIC or JPEG XL could not be read; {CODECS_ADVICE}."
    if count := summary.counts["long_names"]:
        yield (
            f"{counted(count, 'sample')} had a member whose name is over 100 bytes or is not "
            "UTF-8. wids cannot read such names in any tar, and mixes samples up; webdataset and "
            "TokenDataset read them."
        )
    if count := summary.counts["metadata_folder"]:
        yield (
            f"{counted(count, 'sample')} had a key in a folder named like __this__. webdataset "
            "passes over such samples in any tar; wids and TokenDataset read them."
        )
    if len(summary.field_sets) > 1:
        sets = (some(names.split(","), 8).replace(", ", ",") for names in summary.field_sets[:3])
        yield (
            f"Samples differ in their fields ({' | '.join(sets)}). "
            "Hugging Face datasets then fails or drops fields; webdataset and wids do not."
        )
