"""Inverse propensity scoring, capped and normalised (IPS-CN): a row counts less the more popular its item is.

    w_i = min(max(n) / n_i, cap) / cap
    L = w_i · [BPR(s_ui, s_uj) + L2]

The weight covers L2 too, so that `l2` means what it does in `bpr` whatever the cap.

The default cap is that of InvCF's comparison, whose code leaves L2 unweighted. A cap of 30 is TIDE's MF-IPS.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.kernels.index import Index
from distrib.models.batch import Batch, Draw
from distrib.models.losses import bpr
from distrib.models.method import PairwiseMethod, PairwiseOptions
from distrib.options import option


@dataclass(kw_only=True)
class IPSOptions(PairwiseOptions):
    cap: float | None = option(
        "The largest weight, as a multiple of the most popular item's. By default, the median item's.", None, minimum=1
    )


class IPS(PairwiseMethod):
    Options = IPSOptions

    @classmethod
    def derive(cls, options: IPSOptions, history: History) -> dict[str, Any]:
        return {"cap": options.cap or float(np.median(history.item_counts.max() / history.item_counts))}

    def draw(self, rows: Rows) -> Draw:
        return super().draw(rows) | {"item_weight": self._item_weights[rows.items]}

    def loss(self, batch: Batch) -> Tensor:
        dots, penalty = self.dots_and_penalty(batch)
        return batch.mean(batch["item_weight"] * (bpr(dots, batch["unseen"]) + penalty))

    @cached_property
    def _item_weights(self) -> Index:
        counts = self.history.item_counts
        return Index(np.minimum(counts.max() / counts / self.options.cap, 1).astype(np.float32))
