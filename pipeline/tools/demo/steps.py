"""What the demo does before and after the job. Each step keeps what an earlier demo finished."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import safe_open

from pipeline.errors import UsageError
from pipeline.images.decode import decode_image
from pipeline.job.options import Job
from pipeline.model.config import QUANTIZER_PREFIX
from pipeline.model.source import SUBFOLDER, WEIGHTS_FILE, locate_model
from pipeline.output.codec import GRID, read_array
from pipeline.output.layout import Output
from pipeline.output.reader import indexed_shards, read_indexed
from pipeline.storage import is_local, normalize, redact
from pipeline.tools import ShowProgress
from pipeline.tools.demo.photographs import load_photographs, write_shards
from pipeline.tools.demo.sheet import Panel, draw_sheet
from pipeline.tools.fit import NOT_LLADA, NOTE_FILE
from pipeline.tools.token_map import codebook_palette

log = logging.getLogger(__name__)

TRUNK = "google/siglip-base-patch16-224"
_VIEW = "bucket:512"
_CODES = 256
_MARK = ".shardtok-demo"


@dataclass(frozen=True)
class Demo:
    shards: Path
    model: Path
    output: Path
    picture: Path

    @property
    def job(self) -> Job:
        # "local" overrules RAY_ADDRESS: a cluster could not see this folder.
        paths = {"input": self.shards, "output": self.output, "model": self.model}
        values = {key: str(path) for key, path in paths.items()}
        return Job(
            **values, view=_VIEW, address="local", workers=1, compile=False, input_moved=True
        )


def prepare_demo(to: str | os.PathLike[str], progress: ShowProgress) -> Demo:
    """Writes the shards, and fits a tokenizer to them."""
    photographs = load_photographs()
    folder = _own_folder(to)
    demo = Demo(*(folder / name for name in ("shards", "model", "tokens", "token-maps.png")))
    write_shards(photographs, demo.shards)
    log.info("%d photographs lie as shards in %s", len(photographs), demo.shards)
    if (demo.model / SUBFOLDER / NOTE_FILE).exists():
        log.info("Keeping the tokenizer in %s. Delete it to fit another.", demo.model)
    else:
        shutil.rmtree(demo.output, ignore_errors=True)  # Its ids were another tokenizer's.
        _fit(demo, len(photographs), progress)
    return demo


def draw_token_maps(demo: Demo) -> None:
    """From the shards that the job wrote."""
    output = Output.at(str(demo.output))
    ids = {
        sample.key: read_array(sample.fields, GRID)
        for shard in indexed_shards(output)
        for sample in read_indexed(output, shard, shard.nsamples)
    }
    (view,), patch_size = demo.job.views, locate_model(demo.model).config.patch_size
    panels = [
        Panel(each.caption, view.apply(decode_image(each.data), patch_size)[0], ids[each.key])
        for each in load_photographs()
        if each.key in ids
    ]
    with safe_open(demo.model / SUBFOLDER / WEIGHTS_FILE, "numpy") as weights:
        codebook = weights.get_tensor(f"{QUANTIZER_PREFIX}quantize.embedding.weight")
    heading = (
        f"Each cell is the id of a patch of {patch_size} x {patch_size} pixels. Similar codes have "
        f"similar colours.\nThe tokenizer was fitted to these photographs. {NOT_LLADA}"
    )
    draw_sheet(panels, codebook_palette(codebook), heading).save(demo.picture)


def _own_folder(to: str | os.PathLike[str]) -> Path:
    url = normalize(to)
    if not is_local(url):
        raise UsageError(f"--to {redact(url)} is not on disk. Give the demo a local folder.")
    folder = Path(url)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / _MARK).exists():
            raise UsageError(f"{folder} holds files that are not the demo's. Choose another --to.")
        (folder / _MARK).touch()
    except OSError as error:
        raise UsageError(f"Cannot use {folder}: {error.strerror}. Choose another --to.") from None
    return folder


def _fit(demo: Demo, images: int, progress: ShowProgress) -> None:
    log.info("Fitting %d codes to the features of %s (813 MB, downloaded once)", _CODES, TRUNK)
    from pipeline.model.generate import generate_checkpoint
    from pipeline.tools.fit.fitting import fit_tokenizer
    from pipeline.tools.fit.trunk import load_trunk

    try:
        trunk = load_trunk(TRUNK)
    except UsageError as error:
        log.warning("%s", error)
        log.warning("So the demo fits a small encoder with seeded random weights instead.")
        with tempfile.TemporaryDirectory() as folder:
            generate_checkpoint(folder)
            trunk = replace(load_trunk(folder), name="a small encoder with seeded random weights")
    fit_tokenizer(
        trunk,
        [str(demo.shards)],
        _CODES,
        demo.model,
        view=_VIEW,
        samples=images,
        overwrite=True,
        progress=progress,
    )
