"""A request as one function of tensors, from a history to a top k, which `format=onnx` traces."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distrib.models.scoring import PairTerms
from distrib.models.signals.history_rows import HistoryRows
from distrib.ranking.ranker import Ranker
from distrib.ranking.topk import linked
from distrib.serving.new_rows import history_of

# Reading every item's vector is most of a request, so bytes choose the finalists, and floats rank only those.
# The user has 7 bits, since processors without VNNI add the products in pairs of 16.
_ITEM_LEVELS, _USER_LEVELS = 127, 63
_SPARE_FINALISTS = 100


class Request(torch.nn.Module):
    """Items go by their places in `ranker.items`. It gives what `Recommender.recommend(history=…)` does."""

    def __init__(self, ranker: Ranker) -> None:
        super().__init__()
        index, items = ranker.item_index, ranker.items
        assert index is not None
        self._ranker, self._link = ranker, index.link
        self._weight = float(history_of(ranker.history, [0]).weights_or_ones[0])
        self._repeats, self._count = ranker.history.dataset.repeats, len(items)
        self._codes, self._vectors = torch.tensor(items), index.vectors
        # The extra place takes the terms of the item −1, and of any other that is not ranked.
        self._columns = torch.tensor(np.where(ranker.scorer.places < 0, len(items), ranker.scorer.places)).long()
        self._scale = None if index.scale is None else torch.tensor(index.scale).float()
        biases = (
            ranker.fallback.pair_scores(items, items, items),
            np.zeros(len(items)) if index.bias is None else index.bias,
        )
        self._biases = pad(torch.tensor(np.stack(biases)).float(), (0, 1))
        self._steps = index.vectors.abs().amax(0).clamp(min=1e-30) / _ITEM_LEVELS
        # Items with and without a liked row each have columns that are all 0, which need not be read.
        blocks = (index.vectors / self._steps).round().to(torch.int8).T.tensor_split([ranker.history.num_items], 1)
        used = [block.any(1).nonzero()[:, 0] if block.any() else torch.arange(1) for block in blocks]
        self._blocks = [
            (own, block[own].contiguous()) for own, block in zip(used, blocks, strict=True) if block.numel()
        ]

    def forward(self, history: Tensor, allowed: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        history, is_known = self._liked(history)
        vector, terms = self._user_terms(history)
        vector, added = vector * is_known, self._biases.index_select(0, is_known.long()).view(-1)
        if terms:
            items, values = torch.cat([each.items for each in terms]), torch.cat([each.values for each in terms])
            added = added.scatter_add(0, self._columns[items], values * is_known)
        if not self._repeats:
            added = added.scatter(0, history.where(is_known, self._count), -torch.inf)
        # 0 or −inf. onnxruntime's `Where` takes several times as long.
        added = added[:-1] + (1 - allowed.float().reciprocal())
        scale = None if self._scale is None else self._scale * is_known
        k = k.clamp(0, self._count)
        rough = self._scores(self._rough_dots(vector), scale, added)
        finalists = _best(rough, (2 * k + _SPARE_FINALISTS).clamp(max=self._count))
        dots = (vector @ self._vectors[finalists].T)[0]
        scores = self._scores(dots, None if scale is None else scale[finalists], added[finalists])
        best = _best(scores, k)
        best = best[scores[best] > -torch.inf]
        return finalists[best], scores[best]

    def _user_terms(self, history: Tensor) -> tuple[Tensor, list[PairTerms]]:
        scorer = self._ranker.scorer
        if scorer.blend is None:
            return scorer.fold_in(self._ranker.mode).of_visitor(self._vectors[history]), []
        rows = HistoryRows.of_visitor(self._codes[history], scorer.method.reads_times)
        return scorer.blend.user_terms(scorer.pick, dataclasses.replace(rows, weights=rows.weights * self._weight))

    def _liked(self, history: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that count, and whether there are any. If not, one stands in, so that no shape is empty."""
        history = pad(history, (0, 1), value=-1)
        kept = (history >= 0) & (history < self._count)
        history, places = history.where(kept, 0), (kept.cumsum(0) * kept).int()
        if not self._repeats:
            latest = torch.zeros(self._count, dtype=torch.int32).scatter_reduce(0, history, places, "amax")
            kept = kept & (latest[history] == places)
        is_known = kept.any().unsqueeze(0)
        history = history[torch.cat([kept[:-1], ~is_known])]
        torch._check(history.shape[0] > 0)
        return history, is_known

    def _rough_dots(self, vector: Tensor) -> Tensor:
        scaled = vector * self._steps
        step = scaled.abs().max().clamp(min=1e-30) / _USER_LEVELS
        levels = ((scaled / step).round() + _USER_LEVELS).to(torch.uint8)
        return torch.cat([_byte_dots(levels[:, used], block) for used, block in self._blocks]).float() * step

    def _scores(self, dots: Tensor, scale: Tensor | None, added: Tensor) -> Tensor:
        return added + (linked(dots, self._link) if scale is None else scale * linked(dots, self._link))


def _byte_dots(levels: Tensor, block: Tensor) -> Tensor:
    zero, shape = torch.tensor(_USER_LEVELS, dtype=torch.uint8), (1, block.shape[1])
    if torch.compiler.is_exporting():
        return torch.onnx.ops.symbolic("MatMulInteger", (levels, block, zero), dtype=torch.int32, shape=shape).view(-1)
    return ((levels.int() - zero) @ block.int())[0]


def _best(scores: Tensor, count: Tensor) -> Tensor:
    size: Any = count[0].item()
    torch._check(size >= 0)
    torch._check(size <= scores.shape[0])
    return scores.topk(size).indices
