"""Compiles the two halves of a block once, for every block and every number of tokens."""

from __future__ import annotations

import logging
import time
from typing import Any

import torch
from torch import Tensor

from pipeline.model.failures import cause_of, is_out_of_memory
from pipeline.model.llada.encoder import Block, Encoder, Half
from pipeline.model.torch_private import mark_rows_dynamic

log = logging.getLogger(__name__)


class CompiledHalves:
    """Installs itself in `encoder`. If compiled code fails, it says so and restores eager code."""

    def __init__(self, encoder: Encoder, typical_tokens: int) -> None:
        self._encoder = encoder
        self.active = False
        start = time.perf_counter()
        try:
            before = self._compile(Block.before_attention, typical_tokens)
            after = self._compile(Block.after_attention, typical_tokens)
        except Exception as error:  # A missing C compiler, Triton or header, among many others.
            self._fall_back(error)
            return
        encoder.before_attention, encoder.after_attention = before, after
        self.active = True
        log.info("Compiled the encoder's block in %.0f s", time.perf_counter() - start)

    def _compile(self, eager: Half, tokens: int) -> Half:
        # Tuning by the clock would let two workers choose kernels that round differently.
        # A pool of compiler processes would outlast these few kernels, in every worker.
        options: dict[str, Any] = {"deterministic": True, "compile_threads": 1}
        compiled = torch.compile(eager, fullgraph=True, options=options)
        self._trace_and_check(compiled, eager, tokens)

        def run(block: Block, x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
            if len(x) > 1:  # The compiler would build another graph for a size of one.
                try:
                    return compiled(block, x, other)
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    self._fall_back(error)
            return eager(block, x, other)

        return run

    def _trace_and_check(self, compiled: Half, eager: Half, tokens: int) -> None:
        """Kernels are shaped for the first size they see, so that must not depend on the data."""
        encoder = self._encoder
        generator = torch.Generator(encoder.device).manual_seed(0)
        shape = max(tokens, 2), encoder.config.hidden_size
        x, other = (
            torch.randn(shape, generator=generator, device=encoder.device, dtype=dtype)
            for dtype in (torch.float32, encoder.dtype)
        )
        mark_rows_dynamic(x)
        mark_rows_dynamic(other)
        block = encoder.blocks[0]
        for got, wanted in zip(compiled(block, x, other), eager(block, x, other), strict=True):
            error = (got.float() - wanted.float()).norm() / wanted.float().norm()
            if wanted.isfinite().all() and not error < 0.02:
                raise ArithmeticError(f"its result is {error:.1%} away from eager code's")

    def _fall_back(self, error: Exception) -> None:
        log.warning(
            "torch.compile failed, so the encoder runs eagerly, which is slower: %s",
            cause_of(error),
        )
        self._encoder.before_attention = Block.before_attention
        self._encoder.after_attention = Block.after_attention
        self.active = False
