"""What every CLIP-family model offers, whichever library holds its weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, TypeVar

import numpy as np
from PIL import Image

from pipeline.clip.preprocess import Preprocess
from pipeline.clip.text import TextTokenizer
from pipeline.errors import NotFoundError, SampleError, UsageError
from pipeline.images.decode import decode_image
from pipeline.storage import Storage, normalize, redact

DEFAULT_TEMPLATE = "a photo of {}"

ImageLike = Image.Image | bytes | str | os.PathLike[str]
T = TypeVar("T")


class Towers(Protocol):
    """A back end. Both towers return float32 embeddings of unit length, one row for each input."""

    @property
    def batch_size(self) -> int: ...

    @property
    def details(self) -> dict[str, str | int]: ...

    def embed_pixels(self, pixel_values: np.ndarray) -> np.ndarray: ...

    def embed_ids(self, input_ids: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Classification:
    """Images against labels. `scores` and `logits_per_image` are [images, labels]."""

    labels: tuple[str, ...]
    scores: np.ndarray
    logits_per_image: np.ndarray
    image_embeddings: np.ndarray
    text_embeddings: np.ndarray

    @property
    def logits_per_text(self) -> np.ndarray:
        return self.logits_per_image.T

    @property
    def ranked(self) -> list[list[dict[str, str | float]]]:
        """For each image, `{"label", "score"}` for every label, best first."""
        # Logits decide the order, because a sigmoid rounds strong matches to the same score.
        orders = np.argsort(-self.logits_per_image, axis=1, kind="stable")
        return [
            [{"label": self.labels[i], "score": float(scores[i])} for i in order]
            for scores, order in zip(self.scores, orders, strict=True)
        ]


@dataclass(eq=False)
class ClipModel:
    """Logits are `cosine * logit_scale + logit_bias`. Only SigLIP's family has the bias."""

    towers: Towers
    preprocess: Preprocess
    tokenizer: TextTokenizer
    logit_scale: float
    logit_bias: float | None

    def embed_images(self, images: Iterable[ImageLike]) -> np.ndarray:
        """Unit embeddings, float32 [n, width], of Pillow images, files' bytes, paths or URLs."""
        images = [images] if isinstance(images, Image.Image | bytes | str | os.PathLike) else images
        return embed_preprocessed(self, (self.preprocess(_to_rgb(image)) for image in images))

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """Unit embeddings, float32 [n, width]. A text is cut to the model's length."""
        return _in_batches(
            lambda batch: self.towers.embed_ids(self.tokenizer(batch)),
            [texts] if isinstance(texts, str) else texts,
            self.towers.batch_size,
        )

    def classify(
        self, images: Iterable[ImageLike], labels: Sequence[str], template: str = DEFAULT_TEMPLATE
    ) -> Classification:
        """Zero-shot scores: a softmax over the labels for CLIP, a sigmoid of each for SigLIP."""
        texts = self.embed_texts(label_texts(labels, template))
        return compare(self, self.embed_images(images), texts, labels)


def label_texts(labels: Sequence[str], template: str) -> list[str]:
    if isinstance(labels, str) or not labels:
        raise UsageError('give one or more labels, such as "a cat" and "a dog".')
    if "{}" not in template:
        raise UsageError(f"the template {template!r} has no {{}} to mark the label's place.")
    return [template.replace("{}", label) for label in labels]


def embed_preprocessed(model: ClipModel, pixels: Iterable[np.ndarray]) -> np.ndarray:
    return _in_batches(
        lambda batch: model.towers.embed_pixels(model.preprocess.normalize(batch)),
        pixels,
        model.towers.batch_size,
    )


def compare(
    model: ClipModel, images: np.ndarray, texts: np.ndarray, labels: Sequence[str]
) -> Classification:
    # NumPy's matrix product would start BLAS threads beyond the worker's share of cores.
    logits = np.einsum("id,td->it", images, texts) * model.logit_scale
    if model.logit_bias is None:
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores = weights / weights.sum(axis=1, keepdims=True)
    else:
        logits += model.logit_bias
        scores = np.exp(-np.logaddexp(0, -logits))
    return Classification(tuple(labels), scores, logits, images, texts)


def finite(embeddings: np.ndarray) -> np.ndarray:
    if not np.isfinite(embeddings).all():
        raise UsageError(
            "the CLIP model gave an embedding that is not finite. "
            "Check its weights, and compute in fp32."
        )
    return embeddings


def _in_batches(
    embed: Callable[[list[T]], np.ndarray], items: Iterable[T], size: int
) -> np.ndarray:
    remaining = iter(items)
    parts = []
    while batch := list(islice(remaining, size)):
        parts.append(finite(embed(batch)))
    if not parts:
        raise UsageError("there is nothing to embed. Give at least one image or text.")
    return np.concatenate(parts)


def _to_rgb(image: ImageLike) -> Image.Image:
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    if isinstance(image, bytes):
        return decode_image(image)
    url = os.fspath(image)
    try:
        return decode_image(Storage().read(normalize(url)))
    except NotFoundError as error:
        raise UsageError(f"the image {redact(url)} does not exist.") from error
    except SampleError as error:
        raise UsageError(f"the image {redact(url)} cannot be read: {error}") from error
