"""`shardtok clip`: CLIP-family models outside a job."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Annotated

import typer

from pipeline.cli.printing import JsonFlag, print_json, progress_bar, say
from pipeline.errors import UsageError
from pipeline.job.options import Job
from pipeline.storage import Storage, redact
from pipeline.text import NotTextError, decode_text

app = typer.Typer(
    help="Classify, embed, import and export with CLIP-family models.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

MODEL_HELP = "A folder or URL, a hub id as ORG/NAME[/FOLDER][@REVISION], or open_clip's NAME:TAG."
DEVICE_HELP = "PyTorch's device, or OpenVINO's for an export. Default: PyTorch's GPU, or the CPU."
PRECISION_HELP = "auto, fp32, fp16 or bf16. auto is fp16 on a GPU, and else follows the weights."

ModelFlag = Annotated[str, typer.Option(metavar="MODEL", help=MODEL_HELP)]
DeviceFlag = Annotated[str | None, typer.Option(metavar="NAME", help=DEVICE_HELP)]
PrecisionFlag = Annotated[str, typer.Option(metavar="TYPE", help=PRECISION_HELP)]
FolderFlag = Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder, or its URL.")]


class StoredPrecision(StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"


@app.command()
def classify(
    images: Annotated[list[str], typer.Argument(metavar="IMAGE", help="Paths or URLs.")],
    model: ModelFlag,
    labels: Annotated[str, typer.Option(metavar="LABELS", help="Such as 'a cat,a dog'.")],
    template: Annotated[
        str, typer.Option(metavar="TEXT", help="The prompt for each label.")
    ] = Job.model_fields["clip_template"].default,
    device: DeviceFlag = None,
    precision: PrecisionFlag = "auto",
    json: JsonFlag = False,
) -> None:
    """Rank labels for each image, best first.

    CLIP's scores are a softmax over the labels. SigLIP's are a sigmoid of each, and need not add
    up to 1.
    """
    from pipeline.clip.loading import load_clip
    from pipeline.clip.model import compare, label_texts

    names = [label.strip() for label in labels.split(",") if label.strip()]
    texts = label_texts(names, template)
    clip = load_clip(model, device=device, precision=precision)
    embedded = clip.embed_texts(texts)
    for start in range(0, len(images), clip.towers.batch_size):
        batch = images[start : start + clip.towers.batch_size]
        result = compare(clip, clip.embed_images(batch), embedded, names)
        for image, ranked in zip(batch, result.ranked, strict=True):
            if json:
                print_json({"image": redact(image), "labels": ranked})
                continue
            say(redact(image))
            for entry in ranked:
                say(f"  {entry['score']:<10.3g}{entry['label']}")


@app.command()
def embed(
    model: ModelFlag,
    to: Annotated[str, typer.Option(metavar="FILE", help="The .npy file to write, or its URL.")],
    images: Annotated[
        list[str] | None, typer.Argument(metavar="IMAGE", help="Paths or URLs.")
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A text to embed; repeatable.")
    ] = None,
    texts: Annotated[
        str | None, typer.Option(metavar="FILE", help="A UTF-8 file with a text on each line.")
    ] = None,
    device: DeviceFlag = None,
    precision: PrecisionFlag = "auto",
    json: JsonFlag = False,
) -> None:
    """Write embeddings of images or of texts.

    They are float32 and of unit length, a row for each input, in its order.
    """
    import numpy as np

    from pipeline.clip.loading import load_clip

    if sum(map(bool, (images, text, texts))) != 1:
        raise UsageError("give images, or --text, or --texts: one of the three.")
    if not to.endswith(".npy"):
        raise UsageError(f"--to is {redact(to)}, and must name a .npy file.")
    items = images or text or _read_lines(str(texts))
    clip = load_clip(model, device=device, precision=precision)
    embeddings = (clip.embed_images if images else clip.embed_texts)(_with_progress(items))
    file = io.BytesIO()
    np.save(file, embeddings)
    Storage().put(to, file)
    rows, width = embeddings.shape
    if json:
        print_json({"to": redact(to), "shape": [rows, width]})
    else:
        say(f"wrote {rows:,} × {width} embeddings to {redact(to)}")


@app.command("import")
def import_(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A big_vision .npz, or a MobileCLIP state dict.")
    ],
    arch: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="open_clip's name, such as ViT-B-16-SigLIP or MobileCLIP-S2, or its JSON file.",
        ),
    ],
    to: FolderFlag,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="A folder or hub id with SigLIP's text tokenizer. Default: the architecture's.",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Convert a SigLIP or MobileCLIP checkpoint.

    Google's or Apple's own file becomes a folder that --clip and open_clip load.
    """
    from pipeline.clip.importing.checkpoint import import_clip

    import_clip(file, arch, to, tokenizer=tokenizer)
    if json:
        print_json({"to": redact(to)})
    else:
        say(f"wrote {redact(to)}")


@app.command()
def export(
    model: ModelFlag,
    to: FolderFlag,
    weights: Annotated[
        StoredPrecision, typer.Option(help="int8 takes a quarter of the space, and is faster.")
    ] = StoredPrecision.fp32,
    push_to_hub: Annotated[
        str | None, typer.Option(metavar="REPO", help="Also upload the folder to ORG/NAME.")
    ] = None,
    private: Annotated[
        bool, typer.Option("--private", help="Upload only to a private repository.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Convert a CLIP model to OpenVINO, for CPUs. The folder works wherever a CLIP model does."""
    from pipeline.clip.destination import require_empty
    from pipeline.clip.openvino.model import OpenVinoClip

    if private and not push_to_hub:
        raise UsageError("--private needs a repository: pass --push-to-hub ORG/NAME.")
    require_empty(to)
    clip = OpenVinoClip.load(model, weights=weights.value)
    clip.save(to)
    if not json:
        say(f"wrote {redact(to)}")
    commit = clip.push_to_hub(push_to_hub, private=private) if push_to_hub else None
    if json:
        print_json({"to": redact(to), "commit": commit})
    elif commit:
        say(f"uploaded {commit}")


def _read_lines(url: str) -> list[str]:
    if not Storage().stat(url):
        raise UsageError(f"there is no file {redact(url)}.")
    try:
        text = decode_text(Storage().read(url))
    except NotTextError as error:
        raise UsageError(f"{redact(url)} {error}. Save it as UTF-8.") from None
    # `splitlines` would also split at separators that a caption may hold.
    return [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]


def _with_progress(items: Sequence[str]) -> Iterator[str]:
    with progress_bar("embedding") as update:
        for done, item in enumerate(items):
            update(done, len(items))
            yield item
