"""A CLIP model on OpenVINO: converted as it loads, or read from an exported folder."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from pipeline.clip.destination import new_folder, upload
from pipeline.clip.files import Files, linked
from pipeline.clip.model import ClipModel
from pipeline.clip.openvino import graphs
from pipeline.clip.openvino.towers import OpenVinoTowers, Runtime
from pipeline.clip.preprocess import Preprocess
from pipeline.clip.pytorch import load_with_pytorch
from pipeline.clip.source import (
    OPENVINO_CONFIG,
    OPENVINO_FORMAT,
    OPENVINO_TOWERS,
    ClipSource,
    locate_clip,
)
from pipeline.clip.text import TextRule, TextTokenizer
from pipeline.errors import UsageError
from pipeline.extras import require_extra


@dataclass(eq=False)
class OpenVinoClip(ClipModel):
    """Methods that change the model do so in place, and return it, as PyTorch's do."""

    towers: OpenVinoTowers

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        weights: str | None = None,
        tower: str | None = None,
        device: str = "CPU",
        precision: str = "auto",
        threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> OpenVinoClip:
        """Reads an exported folder, or converts any other CLIP model.

        `weights` (fp32, fp16 or int8) is how they are stored, and `precision` how OpenVINO
        computes: "auto" is fp32, with int8 products where the weights are int8. `tower` ("image" or
        "text") loads that one alone. `cache_dir` keeps compiled graphs for the next process.
        """
        require_extra("openvino")
        if tower not in (None, *OPENVINO_TOWERS):
            raise UsageError(f'unknown tower {tower!r}. Choose "image" or "text".')
        if weights not in (None, *graphs.WEIGHT_TYPES):
            raise UsageError(f"unknown type of weights {weights!r}. Choose fp32, fp16 or int8.")
        runtime = Runtime(device, precision, threads, cache_dir)
        source = locate_clip(model)
        loaded = (read_export if source.kind == "openvino" else _convert)(source, runtime, tower)
        return loaded._compress(weights) if weights else loaded

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        # A folder without this tower has no tokenizer either, and the tower is the cause to name.
        self.towers.compiled("text")
        return super().embed_texts(texts)

    def to(self, device: str) -> Self:
        """Moves to another OpenVINO device, such as GPU, NPU or AUTO."""
        self.towers = OpenVinoTowers(
            self.towers.graphs, replace(self.towers.runtime, device=device)
        )
        return self

    def reshape(
        self,
        batch_size: int | None = None,
        length: int | None = None,
        image_size: int | tuple[int, int] | None = None,
    ) -> Self:
        """Fixes the sizes given, and prepares inputs to match. `image_size` is (height, width)."""
        sides = (image_size, image_size) if isinstance(image_size, int) else image_size
        if any(size is not None and size < 1 for size in (batch_size, length, *(sides or ()))):
            raise UsageError("a batch size, a length and an image size must be at least 1.")
        rows = batch_size or self.towers.fixed_batch_size or -1
        preprocess = self.preprocess.for_size(*sides) if sides else self.preprocess
        rule = replace(self.tokenizer.rule, length=length or self.tokenizer.rule.length)
        shapes = {"image": (rows, 3, *preprocess.size), "text": (rows, rule.length)}
        self._change_graphs(lambda name, graph: graphs.reshape(graph, shapes[name]))
        self.preprocess, self.tokenizer = preprocess, replace(self.tokenizer, rule=rule)
        return self

    def half(self) -> Self:
        """Stores the weights as fp16."""
        return self._compress("fp16")

    def compile(self) -> Self:
        """Compiles now, and not on first use."""
        for name in self.towers.graphs:
            self.towers.compiled(name)
        return self

    def save(self, to: str | os.PathLike[str]) -> None:
        """Writes a folder that loads like any CLIP model. `to` is a new folder or URL."""
        config: dict[str, Any] = {
            "format": OPENVINO_FORMAT,
            "towers": list(self.towers.graphs),
            "logit_scale": self.logit_scale,
            "logit_bias": self.logit_bias,
            "image": asdict(self.preprocess),
            "text": asdict(self.tokenizer.rule),
        }
        with new_folder(to, last=OPENVINO_CONFIG) as folder:
            if "text" in self.towers.graphs:
                self.tokenizer.save(folder)
            # An upload leaves a repository's other files, and an older tokenizer may be among them.
            config["tokenizer_files"] = sorted(path.name for path in folder.iterdir())
            for name, graph in self.towers.graphs.items():
                graphs.write(graph, folder / OPENVINO_TOWERS[name][0])
            (folder / OPENVINO_CONFIG).write_text(json.dumps(config, indent=2) + "\n")

    def push_to_hub(self, repository: str, *, private: bool = False) -> str:
        """Uploads what `save` writes, in one commit, and returns that commit's URL."""
        return upload(self.save, repository, private)

    def _compress(self, weights: str) -> Self:
        order = graphs.WEIGHT_TYPES
        for have in map(graphs.weight_type, self.towers.graphs.values()):
            if have in order and order.index(have) > order.index(weights):
                raise UsageError(
                    f"these weights are {have} already, and cannot become {weights} again. "
                    "Start from the original model."
                )
        return self._change_graphs(lambda _, graph: graphs.compress(graph, weights))

    def _change_graphs(self, change: Callable[[str, Any], Any]) -> Self:
        changed = {name: change(name, graph) for name, graph in self.towers.graphs.items()}
        self.towers = OpenVinoTowers(changed, self.towers.runtime)
        return self


def read_export(source: ClipSource, runtime: Runtime, tower: str | None = None) -> OpenVinoClip:
    config = source.config
    with source.explained():
        if tower and tower not in config["towers"]:
            raise UsageError(f"{source.name} was saved without its {tower} tower.")
        found = {}
        for name in [tower] if tower else config["towers"]:
            with linked(Files(source.network.folder, OPENVINO_TOWERS[name]).fetch()) as folder:
                found[name] = graphs.read(folder / OPENVINO_TOWERS[name][0])
        return OpenVinoClip(
            OpenVinoTowers(found, runtime),
            Preprocess.from_json(config["image"]),
            TextTokenizer(TextRule(**config["text"]), source.tokenizer.fetch()),
            config["logit_scale"],
            config["logit_bias"],
        )


def _convert(source: ClipSource, runtime: Runtime, tower: str | None) -> OpenVinoClip:
    model = load_with_pytorch(source, "cpu", "fp32")
    # Two of each, because a tracer may take an axis of one for a constant.
    examples = {
        "image": np.zeros((2, 3, *model.preprocess.size), np.float32),
        "text": model.tokenizer(["a cat", "a photo of a dog"]),
    }
    converted = {
        name: graphs.convert(name, getattr(model.towers, name), examples[name])
        for name in ([tower] if tower else OPENVINO_TOWERS)
    }
    towers = OpenVinoTowers(converted, runtime)
    return OpenVinoClip(
        towers, model.preprocess, model.tokenizer, model.logit_scale, model.logit_bias
    )
