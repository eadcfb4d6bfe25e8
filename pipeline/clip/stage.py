"""The CLIP stage of the worker: from images and captions to the fields that it adds."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.clip.loading import load_source
from pipeline.clip.model import DEFAULT_TEMPLATE, compare, finite, label_texts
from pipeline.clip.source import ClipSource
from pipeline.output.codec import CLIP_FIELDS
from pipeline.shards.fields import npy_bytes

OnDevice = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Scored:
    """`score` is None for an image without a caption."""

    score: float | None
    fields: dict[str, bytes]


class ClipStage:
    """`threads` bounds OpenVINO. PyTorch's threads are the process's, and the worker sets those."""

    def __init__(
        self,
        source: ClipSource,
        *,
        labels: Sequence[str] = (),
        template: str = DEFAULT_TEMPLATE,
        embeddings: bool = False,
        device: str = "cpu",
        precision: str = "auto",
        threads: int | None = None,
    ) -> None:
        texts = label_texts(labels, template) if labels else []
        # `device` is PyTorch's. An export stays on the CPU, and leaves a GPU to the encoder.
        self._model = load_source(
            source, "CPU" if source.kind == "openvino" else device, precision, threads
        )
        self._labels = labels
        self._label_embeddings = self._model.embed_texts(texts) if texts else None
        self._embeddings = embeddings
        # A Hugging Face tokenizer must not be called by two threads at once.
        self._tokenizing = threading.Lock()
        self.preprocess = self._model.preprocess
        self.batch_size = self._model.towers.batch_size
        self.details = self._model.towers.details
        # Tokenizers load and graphs compile on first use. A broken model must stop the job now,
        # and not fail every shard.
        self.score([np.zeros((*self.preprocess.size, 3), np.uint8)], ["a caption"])

    def score(
        self,
        pixels: Sequence[np.ndarray],
        captions: Sequence[str | None],
        on_device: OnDevice = nullcontext,
    ) -> list[Scored]:
        """Scores preprocessed images against their captions. A blank caption is no caption.

        Only the towers run inside `on_device`. Their inputs are made before it.
        """
        model = self._model
        distinct = list(dict.fromkeys(text for text in captions if text and not text.isspace()))
        values = [model.preprocess.normalize(part) for part in self._batches(pixels)]
        with self._tokenizing:
            ids = [model.tokenizer(part) for part in self._batches(distinct)]
        with on_device():
            images = [row for part in values for row in finite(model.towers.embed_pixels(part))]
            rows = [row for part in ids for row in finite(model.towers.embed_ids(part))]
        texts: dict[str | None, np.ndarray] = dict(zip(distinct, rows, strict=True))
        return [
            self._describe(image, texts.get(caption))
            for image, caption in zip(images, captions, strict=True)
        ]

    def _batches(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        return [items[at : at + self.batch_size] for at in range(0, len(items), self.batch_size)]

    def _describe(self, image: np.ndarray, text: np.ndarray | None) -> Scored:
        score = None if text is None else float(image @ text)
        record: dict[str, Any] = {"score": score}
        if self._label_embeddings is not None:
            result = compare(self._model, image[None], self._label_embeddings, self._labels)
            record["labels"] = result.ranked[0]
        score_field, image_field, text_field = CLIP_FIELDS
        fields = {score_field: json.dumps(record).encode()}
        if self._embeddings:
            fields[image_field] = npy_bytes(image.astype("<f2"))
            if text is not None:
                fields[text_field] = npy_bytes(text.astype("<f2"))
        return Scored(score, fields)
