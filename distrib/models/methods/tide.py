"""TIDE (Zhao et al., TKDE 2022): an item's popularity is its lasting quality q plus a passing conformity c.

    c_i(t) = β_i · Σ exp(−(t − t_l)/τ)   over the item's clicks with t_l < t
    ŷ(u, i, t) = tanh(q_i + c_i(t)) · softplus(s_ui)
    L = BPR(ŷ(u, i, t), ŷ(u, j, t)) + L2

q and β are the softplus of raw per-item values. The mode `full` ranks by ŷ at the end of the training period, `int`
by ŷ without conformity, and `e` by s alone.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from distrib.data.conformity import Conformity
from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.models import negatives
from distrib.models.batch import Batch, Draw
from distrib.models.losses import bpr
from distrib.models.method import PairwiseMethod, PairwiseOptions
from distrib.models.needs import Needs, Sizes
from distrib.models.scoring import ItemTerms, Link, Read
from distrib.models.table import Table
from distrib.options import option

_TAUS_IN_SPAN = 30
_RAW_QUALITY = -1.0
_CONFORMITY_BYTES = 28


@dataclass(kw_only=True)
class TideOptions(PairwiseOptions):
    negatives: int = option("Uniform negatives for each row.", 4, minimum=1, maximum=1024)
    tau: float | None = option("Conformity's τ in seconds; by default a thirtieth of the period.", None, above=0)
    beta: float | None = option("Initial β; by default an average click's conformity starts at 1.", None, above=0)
    quality_rate: float = option("Learning rate of q.", 0.3, above=0)
    beta_rate: float = option("Learning rate of β.", 0.03, above=0)
    ablation: str = option(
        "Train without q, without c, or with one fixed q for all items.", "none", choices=("none", "noq", "noc", "fixq")
    )


class TIDE(PairwiseMethod):
    Options = TideOptions
    modes = ("full", "int", "e")
    needs_times = draws_slowly = True

    @classmethod
    def derive(cls, options: TideOptions, history: History) -> dict[str, Any]:
        tau = options.tau or max(history.span_seconds, 1e-9) / _TAUS_IN_SPAN
        return {"tau": tau, "beta": options.beta or float(1 / Conformity(history.indexes, tau).mean_at_clicks())}

    def tables(self) -> list[Table]:
        options = self.options
        raw_beta = options.beta + math.log(-math.expm1(-options.beta))
        return [
            *self.encoder(),
            self.table("quality", "item", dim=1, rate=options.quality_rate, init_mean=_RAW_QUALITY, init_std=0.0),
            self.table("beta", "item", dim=1, rate=options.beta_rate, init_mean=raw_beta, init_std=0.0),
        ]

    def needs(self, sizes: Sizes) -> Needs:
        needs = super().needs(sizes)
        return needs._replace(gpu_bytes_a_row=needs.gpu_bytes_a_row + _CONFORMITY_BYTES)

    def draw(self, rows: Rows) -> Draw:
        drawn = super().draw(rows)
        assert rows.times is not None
        return drawn | {"recent_clicks": self._conformity.at(negatives.codes(drawn, "items"), rows.times)}

    def loss(self, batch: Batch) -> Tensor:
        dots, penalty = self.dots_and_penalty(batch)  # [G, g, 1 + K]
        quality = self._quality(batch.vectors("quality", "items").squeeze(-1))
        beta = self._beta(batch.vectors("beta", "items").squeeze(-1))
        scores = torch.tanh(quality + beta * batch["recent_clicks"]) * softplus(dots)
        return batch.mean(bpr(scores, batch["unseen"]) + penalty)

    def link(self, mode: str) -> Link:
        return "identity" if mode == "e" else "softplus"

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        pull = self._pull(read, items, mode)
        return ItemTerms(read("item"), scale=None if pull is None else pull.tanh())

    def user_free_scores(self, read: Read, items: np.ndarray, mode: str) -> Tensor | None:
        # Before the tanh, which keeps the order but would tie the most popular items at 1.
        return self._pull(read, items, mode)

    def item_traits(self, read: Read, items: np.ndarray) -> dict[str, Tensor]:
        return {"quality": self._quality(read("quality")[:, 0]), "beta": self._beta(read("beta")[:, 0])}

    def _pull(self, read: Read, items: np.ndarray, mode: str) -> Tensor | None:
        """q + c at the end of the period, or q. None where the mode leaves neither."""
        if mode == "e" or (mode == "int" and self.options.ablation == "noq"):
            return None
        quality = self._quality(read("quality")[:, 0].double())
        if mode == "int":
            return quality
        return quality + self._beta(read("beta")[:, 0].double()) * quality.new_tensor(self._final_clicks[items])

    def _quality(self, raw: Tensor) -> Tensor:
        if self.options.ablation == "noq":
            return torch.zeros_like(raw)
        return softplus(raw.detach() if self.options.ablation == "fixq" else raw)

    def _beta(self, raw: Tensor) -> Tensor:
        return torch.zeros_like(raw) if self.options.ablation == "noc" else softplus(raw)

    @cached_property
    def _conformity(self) -> Conformity:
        return Conformity(self.history.indexes, self.options.tau, self.history.sharing)

    @cached_property
    def _final_clicks(self) -> np.ndarray:
        return self.history.decayed_counts(self.options.tau * math.log(2))
