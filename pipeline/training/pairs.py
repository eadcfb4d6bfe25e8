"""Reads input shards as pairs of an image and a caption, for contrastive training."""

from __future__ import annotations

import logging
import os
import random
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count, islice, repeat
from typing import Any

import torch
from PIL import Image
from torch.utils.data import default_collate

from pipeline.errors import SampleError, UsageError
from pipeline.images.decode import decode_image
from pipeline.storage import Storage
from pipeline.training.captions import CaptionTokenizer
from pipeline.training.epochs import MAX_WORKERS, EpochDataset, ReaderPart, make_order
from pipeline.training.pairing import SKIP_REASONS, Pairing, RawPair
from pipeline.training.ranks import agree
from pipeline.training.rounds import InputShard, Rounds, list_inputs
from pipeline.training.schedule import Share
from pipeline.training.shuffling import derive_seed
from pipeline.training.states import Listed
from pipeline.training.transforms import ImageTransform

Pair = tuple[torch.Tensor, torch.Tensor]
Path = str | os.PathLike[str]

NOISE_OFFSETS = 2**20

log = logging.getLogger(__name__)


class PairDataset(EpochDataset):
    """`(image, input_ids)` for each caption of each image in input shards.

    It divides shards among ranks and loader workers itself. Shards carry no counts, so ranks stay
    in step only with `samples_per_epoch`; without it, an epoch gives every pair once.
    """

    def __init__(
        self,
        input: Path | Sequence[Path] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        batch_size: int | None = None,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        transform: Callable[[Image.Image], torch.Tensor] | None = None,
        tokenizer: Callable[[list[str]], torch.Tensor] | None = None,
        image: str | None = None,
        captions: str | Sequence[str] = ("txt", "json.captions", "json.caption"),
        split_lines: bool = True,
        exclude: str | Sequence[str] = (),
        synthetic: bool = False,
        shuffle_buffer: int = 1000,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        order = make_order(
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            batch_size=batch_size,
            drop_last=drop_last,
            shuffle_buffer=shuffle_buffer,
            samples_per_epoch=samples_per_epoch,
        )
        if samples_per_epoch is None and (synthetic or drop_last):
            raise UsageError("synthetic and drop_last need a count. Pass samples_per_epoch.")
        if samples_per_epoch is None and shuffle and order.world_size > 1:
            log.warning("Without samples_per_epoch, ranks end an epoch at different steps.")
        storage, shards = Storage(storage_options), []
        if not synthetic:
            inputs, excluded = _several(input or ()), _several(exclude)
            rows = list_inputs(storage, inputs, excluded)
            rows = agree(repr((inputs, excluded)), rows, order.rank, order.world_size)
            shards = [InputShard(*row) for row in rows]
        super().__init__(order, {shard.name: Listed(str(shard.size)) for shard in shards})
        self._rounds = Rounds(
            storage, shards, Pairing(image, _several(captions), split_lines), order
        )
        self._synthetic = synthetic
        self._transform = transform or ImageTransform(train=shuffle)
        self._tokenizer = tokenizer or CaptionTokenizer()
        # A row for each loader worker, because += on shared memory is not atomic.
        self._skips = torch.zeros(MAX_WORKERS, len(SKIP_REASONS), dtype=torch.int64).share_memory_()

    @property
    def skipped(self) -> dict[str, int]:
        """Samples that this rank and its loader workers have skipped so far, by reason."""
        return dict(zip(SKIP_REASONS, self._skips.sum(0).tolist(), strict=True))

    def __len__(self) -> int:
        if self._order.samples_per_epoch is None:
            raise TypeError("Input shards carry no counts. Pass samples_per_epoch to have a len().")
        return self._share().batches

    def _share(self) -> Share:
        total = self._order.samples_per_epoch or 0
        return self._order.share(total - total % self._order.world_size)

    def _read(self, turn: ReaderPart) -> Iterator[Pair]:
        pairs = self._make_up(turn) if self._synthetic else self._prepare(turn)
        sizes: Iterator[int] = repeat(self._order.batch_size or 1)
        if self._order.samples_per_epoch:
            sizes = self._share().of_worker(turn.worker, turn.workers).sizes_after(turn.cursor.done)
        for size in sizes:
            if not (batch := list(islice(pairs, size))):
                return
            turn.cursor.done += len(batch)
            yield batch[0] if self._order.batch_size is None else tuple(default_collate(batch))

    def _make_up(self, turn: ReaderPart) -> Iterator[Pair]:
        like = _seeded(self._transform, Image.new("RGB", (224, 224)), seed=0)
        for image, caption in _synthetic_pairs(like, turn.own_seed, turn.cursor.done):
            yield image, self._tokenizer([caption])[0]

    def _prepare(self, turn: ReaderPart) -> Iterator[Pair]:
        decode = lru_cache(maxsize=1)(decode_image)  # unshuffled, an image's pairs are adjacent
        cursor, empty_rounds = turn.cursor, 0
        for pairs in self._rounds.read(turn):
            empty_rounds += 1
            for pair in pairs:
                if (image := self._decode(pair, decode, turn.worker)) is not None:
                    empty_rounds = 0
                    seed = derive_seed(turn.own_seed, cursor.round, cursor.taken)
                    yield _seeded(self._transform, image, seed), self._tokenize(pair)
            if self._order.samples_per_epoch is None:
                return
            if empty_rounds > turn.workers * self._order.world_size:
                raise UsageError(
                    f"No sample of the input has a readable image and a caption: {self.skipped}. "
                    "Name their fields with image= and captions=."
                )

    def _decode(
        self, pair: RawPair, decode: Callable[[bytes], Image.Image], worker: int
    ) -> Image.Image | None:
        if pair.skip is None:
            with suppress(SampleError):
                return decode(pair.image).copy()  # a transform may draw on it
        if pair.is_first:
            self._skips[worker % MAX_WORKERS, SKIP_REASONS.index(pair.skip or "unreadable")] += 1
        return None

    def _tokenize(self, pair: RawPair) -> torch.Tensor:
        try:
            return self._tokenizer([pair.caption])[0]
        except UsageError as error:
            raise UsageError(f"{pair.shard}, sample {pair.key}: {error}") from None


def _synthetic_pairs(
    like: torch.Tensor, seed: int, start: int
) -> Iterator[tuple[torch.Tensor, str]]:
    """Random images like `like`, with captions, to tell a slow loader from a slow model."""
    # Drawing each image afresh would be too slow to feed a GPU, so they are cut from one noise.
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(like.numel() + NOISE_OFFSETS, generator=generator).to(like.dtype)
    for position in count(start):
        draws = random.Random(derive_seed(seed, position))
        offset = draws.randrange(NOISE_OFFSETS)
        image = noise[offset : offset + like.numel()].view(like.shape).clone()
        yield image, " ".join(draws.choices(string.ascii_lowercase, k=4))


def _seeded(
    transform: Callable[[Image.Image], torch.Tensor], image: Image.Image, seed: int
) -> torch.Tensor:
    """Seeding each call makes any of torchvision's transforms repeat after a resume."""
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        return transform(image)
    finally:
        torch.default_generator.set_state(state)


def _several(value: Path | Sequence[Path]) -> tuple[str, ...]:
    paths = [value] if isinstance(value, str | os.PathLike) else value
    return tuple(os.fspath(path) for path in paths)
