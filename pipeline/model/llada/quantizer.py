"""From features to ids: the codebook row with the highest cosine similarity."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.model.llada.linear import arrange, linear
from pipeline.model.spec import NOT_FINITE

UNSETTLED = -2

_CHUNK_TOKENS = 4096
_SHORTLIST = 4
_GROUP = 128
# Rounding both unit vectors and their product to fp16 moves a score by at most 3 × 2**-11.
_FP16_ERROR = 2**-9


class Quantizer:
    """With `fp16_shortlist`, it scores in fp16, for tensor cores, and still gives float32's ids."""

    def __init__(
        self, codebook: Tensor, weight: Tensor, bias: Tensor, fp16_shortlist: bool = False
    ) -> None:
        """float32 [codes, embed], and `quant_conv` as [embed, hidden] and [embed]."""
        # Cosine argmax ignores the feature's length, so quant_conv folds into the codebook.
        codes = F.normalize(codebook, dim=1)
        # Nor does it see a shift or a scale common to all codes. Without them fp16 resolves more.
        codes -= codes.mean(0)
        self._weight, self._bias = linear(codes, arrange(weight.T.contiguous()), None), codes @ bias
        longest = torch.hypot(self._weight.norm(dim=1), self._bias).max().clamp(min=1e-30)
        self._weight /= longest
        self._bias /= longest
        self._fp16_weight: Tensor | None = None
        if fp16_shortlist and len(codes) > _SHORTLIST:
            self._fp16_weight = _with_column(self._weight, self._bias)
        else:
            self._weight = arrange(self._weight)

    def __call__(self, features: Tensor) -> Tensor:
        """Ids or NOT_FINITE, from float32 [tokens, hidden]."""
        return self.settle(self.propose(features), features)

    def propose(self, features: Tensor) -> Tensor:
        """Ids, NOT_FINITE or UNSETTLED. It never waits for the device."""
        pick = self._pick_exactly if self._fp16_weight is None else self._pick_from_shortlist
        return torch.cat([pick(chunk) for chunk in features.split(_CHUNK_TOKENS)])

    def settle(self, ids: Tensor, features: Tensor) -> Tensor:
        """Scores the UNSETTLED tokens against every code in float32, and changes `ids` in place."""
        (unsettled,) = (ids == UNSETTLED).nonzero(as_tuple=True)
        if len(unsettled):
            for rows in unsettled.split(_CHUNK_TOKENS):
                ids[rows] = self._pick_exactly(features[rows.to(features.device)]).to(ids.device)
        return ids

    def _pick_exactly(self, features: Tensor) -> Tensor:
        best, ids = linear(features, self._weight, self._bias).max(1)
        return ids.where(best.isfinite(), NOT_FINITE)

    def _pick_from_shortlist(self, features: Tensor) -> Tensor:
        assert self._fp16_weight is not None
        shrink = (features.norm(dim=1).square() + 1).rsqrt()
        units = _with_column(features * shrink[:, None], shrink)
        fp16_scores, codes = _highest(F.linear(units, self._fp16_weight))
        codes = codes.sort().values  # The lowest index wins a tie.
        scores = (self._weight[codes] @ features[:, :, None])[:, :, 0] + self._bias[codes]
        best, place = scores.max(1)
        # No code off the list can beat this bound. NaN compares false, and so is settled later.
        certain = best * shrink > fp16_scores[:, -1].float() + _FP16_ERROR
        return codes.gather(1, place[:, None])[:, 0].where(certain, UNSETTLED)


def _highest(scores: Tensor) -> tuple[Tensor, Tensor]:
    """`topk` of each row, which by itself would read the row several times on a GPU."""
    groups, rest = divmod(scores.shape[1], _GROUP)
    if rest or groups <= _SHORTLIST:
        return scores.topk(_SHORTLIST)
    # The highest few lie in the few groups with the highest maxima.
    chosen = scores.unflatten(1, (groups, _GROUP)).amax(2).topk(_SHORTLIST).indices
    members = (chosen[:, :, None] * _GROUP + torch.arange(_GROUP, device=scores.device)).flatten(1)
    values, places = scores.gather(1, members).topk(_SHORTLIST)
    return values, members.gather(1, places)


def _with_column(matrix: Tensor, column: Tensor) -> Tensor:
    """In fp16, with zeros up to a width that tensor cores take at full speed."""
    rows, width = matrix.shape
    joined = matrix.new_zeros(rows, (width // 64 + 1) * 64, dtype=torch.float16)
    joined[:, :width], joined[:, width] = matrix, column
    return joined
