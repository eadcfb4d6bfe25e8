"""Tells the kinds of checkpoint apart, and writes a folder that open_clip loads.

Its two public functions must import without the `clip` extra, so open_clip is imported on use.
"""

from __future__ import annotations

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.clip.destination import new_folder, require_empty
from pipeline.clip.files import locate_tokenizer
from pipeline.clip.source import OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS
from pipeline.clip.text import TextTokenizer, open_clip_text_rule
from pipeline.errors import UsageError
from pipeline.extras import require_extra
from pipeline.storage import Storage, basename, is_local, normalize, redact

# For Google's weights, Google's own copy of the vocabulary that all English SigLIPs share.
TOKENIZER_HOMES = {"timm/ViT-B-16-SigLIP": "google/siglip-base-patch16-224"}


def load_clip_weights(model: Any, file: str | os.PathLike[str]) -> None:
    """Loads big_vision's SigLIP or Apple's MobileCLIP into an open_clip model, in place.

    The model's activations, norms and preprocessing configuration are set to match. If a tensor is
    missing, misshapen or unused, the model is left as it was.
    """
    require_extra("clip")
    with _on_disk(file) as path:
        _load(model, path)


def import_clip(
    file: str | os.PathLike[str],
    arch: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    tokenizer: str | None = None,
) -> None:
    """Turns such a file into a safetensors folder. `arch` is open_clip's name, or a JSON file."""
    from safetensors.torch import save_file

    require_extra("clip")
    require_empty(to)
    architecture = _read_architecture(os.fspath(arch))
    model = _build(architecture)
    with _on_disk(file) as path:
        layout = _load(model, path)
    config = {"model_cfg": architecture, "preprocess_cfg": layout.PREPROCESS}
    text_tokenizer = _find_tokenizer(architecture, tokenizer)
    layout.configure(config)
    with new_folder(to, last=OPEN_CLIP_CONFIG) as folder:
        text_tokenizer.save(folder)
        tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
        save_file(tensors, folder / OPEN_CLIP_WEIGHTS[0])
        (folder / OPEN_CLIP_CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _load(model: Any, file: Path) -> ModuleType:
    import open_clip

    from pipeline.clip.importing import big_vision, mobileclip

    if not isinstance(model, open_clip.CustomTextCLIP):
        raise UsageError("this architecture is neither a SigLIP nor a MobileCLIP of open_clip.")
    layout = big_vision if big_vision.is_big_vision(file) else mobileclip
    layout.load(model, file)
    preprocess = {"size": model.visual.image_size, "mode": "RGB", "fill_color": 0}
    open_clip.set_model_preprocess_cfg(model, preprocess | layout.PREPROCESS)
    return layout


def _read_architecture(arch: str) -> dict[str, Any]:
    import open_clip

    if arch.endswith(".json"):
        with _on_disk(arch) as path:
            try:
                config = json.loads(path.read_bytes())
                return dict(config.get("model_cfg", config))
            except (AttributeError, TypeError, ValueError) as error:
                raise UsageError(f"{path} is not an open_clip configuration: {error}") from error
    known = [name for name in open_clip.list_models() if "SigLIP" in name or "MobileCLIP" in name]
    if arch not in open_clip.list_models():
        near = get_close_matches(arch, known, 1) or ["ViT-B-16-SigLIP"]
        raise UsageError(f"open_clip has no architecture {arch}. Did you mean {near[0]}?")
    return open_clip.get_model_config(arch)


def _build(architecture: dict[str, Any]) -> Any:
    import open_clip

    options = copy.deepcopy(architecture)
    if not options.pop("custom_text", False) or "hf_model_name" in options.get("text_cfg", {}):
        raise UsageError(
            "this architecture is neither a SigLIP nor a MobileCLIP. "
            "Choose one such as ViT-B-16-SigLIP or MobileCLIP-S2."
        )
    try:
        options["vision_cfg"]["timm_model_pretrained"] = False
        return open_clip.CustomTextCLIP(**options)
    except (AssertionError, KeyError, RuntimeError, TypeError) as error:
        raise UsageError(f"open_clip cannot build this architecture: {error!r}") from error


def _find_tokenizer(architecture: dict[str, Any], given: str | None) -> TextTokenizer:
    text = architecture["text_cfg"]
    if not (usual := text.get("hf_tokenizer_name")):
        if given:
            raise UsageError("this architecture has CLIP's own tokenizer, and takes no other.")
        return TextTokenizer(open_clip_text_rule(architecture), {})
    name = given or TOKENIZER_HOMES.get(usual, usual)
    try:
        files = locate_tokenizer(name).fetch()
    except UsageError as error:
        raise UsageError(
            f"{error} This is the text tokenizer: --tokenizer names another."
        ) from error
    tokenizer = TextTokenizer(open_clip_text_rule(architecture), files)
    if tokenizer.vocabulary_size != text.get("vocab_size"):
        raise UsageError(
            f"the tokenizer {redact(name)} has {tokenizer.vocabulary_size} ids, and the model has "
            f"{text.get('vocab_size')}. Give the model's own with --tokenizer."
        )
    return tokenizer


@contextmanager
def _on_disk(file: str | os.PathLike[str]) -> Iterator[Path]:
    url = normalize(file)
    entry = Storage().stat(url)
    if entry is None:
        raise UsageError(f"there is no file {redact(url)}.")
    if is_local(url):
        yield Path(url)
        return
    with tempfile.TemporaryDirectory(prefix="shardtok-") as folder:
        path = Path(folder, basename(url))
        with Storage().open(entry) as stream, open(path, "wb") as local:
            shutil.copyfileobj(stream, local)
        yield path
