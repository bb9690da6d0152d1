"""What comes next: the cosine between the item's vector and a small causal encoder of the history.

    h = Σ_k d_k ⊙ a_k + (W a) ⊙ σ(G a)        L = SM(h, v_i), from the rows before the row of i

The a_k are moving averages of the history's vectors, of length 1, from the latest row alone to the latest 65. The
vectors are `taste`'s, so the encoder adds nothing to what the top k reads.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import glu

from distrib.data.rows import Rows
from distrib.kernels import gather
from distrib.kernels.index import Index
from distrib.models.batch import Batch, Draw, Ids
from distrib.models.losses import softmax
from distrib.models.needs import Sizes
from distrib.models.scoring import Pick
from distrib.models.signals.arrays import Array, like, unit
from distrib.models.signals.history_rows import HistoryRows, place_profiles
from distrib.models.signals.signal import Term, VectorSignal, mean_of_some

# In each average, how much a row counts beside the one after it.
_RATES = (0.0, 0.7, 0.97)
# A step draws one row from each of these ranges of places before its row, to stand for the range.
_EDGES = (0, 1, 2, 3, 5, 9, 17, 33, 65)
_DROPOUT = 0.1
_TEMPERATURE = 0.6  # as a share of τ


class Order(VectorSignal):
    name, shares, reads, needs_times, takes_arrays = "order", "taste", ("item",), True, True
    terms = (Term("order", 0.7, 3.0),)
    _profiles: Tensor

    def __init__(self, method: Any) -> None:
        super().__init__(method)
        options = self.options
        self.scales = torch.nn.Parameter(torch.full((len(_RATES), options.dim), 0.25))
        self.gated = torch.nn.Parameter(torch.randn(len(_RATES) * options.dim, 2 * options.dim) * 0.02)
        self.register_buffer("_profiles", place_profiles(_RATES, _EDGES[-1]), persistent=False)
        self._edges, self._shares = Index(np.array(_EDGES)), Index(self._profiles.diff().T.numpy())

    def lookups(self, sizes: Sizes) -> dict[str, int]:
        return {"item": sizes.rows // 2 * len(_EDGES)}

    def draw(self, rows: Rows, drawn: Mapping[str, Any]) -> Draw:
        sequences, some = self.sequences, slice(-drawn["is_other"].shape[1], None)
        known, items = sequences.count_before(rows)[:, some, None], rows.items[:, some]
        edges = torch.minimum(self._edges.on(known.device), known)
        sizes = edges[..., 1:] - edges[..., :-1]
        chances, keeps = rows.uniform_per_row("order", 2 * sizes.shape[2])[:, some].chunk(2, 2)
        back = edges[..., :-1] + (chances * sizes).long()
        earlier = sequences.at(rows.users[:, some], known - 1 - back)
        # With repeats, the row's own item would give the answer away.
        counts = sizes * ((earlier != items.unsqueeze(2)) & (keeps >= _DROPOUT))
        shares = self._shares[back.clamp(max=_EDGES[-1] - 1)] * counts.unsqueeze(3)
        return {"next": Ids("item", items), "earlier": Ids("item", earlier), "earlier_weights": shares.movedim(3, 0)}

    def loss(self, batch: Batch) -> Tensor:
        shares = batch["earlier_weights"]
        averages = gather.bags([batch.pick("item", "earlier")] * len(_RATES), shares.unbind())
        loss = softmax(self._encoded(torch.stack(averages, 2)), batch.pick("item", "next"), batch.pick("item", "item"))
        some, temperature = slice(-shares.shape[2], None), self.options.temperature * _TEMPERATURE
        return mean_of_some(loss, batch, some, shares[-1].amax(2) > 0, temperature)

    def user_vectors(self, pick: Pick, rows: HistoryRows) -> Tensor:
        return unit(self._encoded(rows.bags(pick, "item", rows.weighted(self._profiles))))

    def _encoded(self, averages: Array) -> Array:
        """From [..., K, dim] of any length."""
        averages = unit(averages)
        both = averages.reshape(*averages.shape[:-2], len(self.gated)) @ like(averages, self.gated)
        half = both.shape[-1] // 2
        gated = glu(both) if isinstance(both, Tensor) else both[..., :half] * (1 + np.tanh(both[..., half:] / 2)) / 2
        return (averages * like(averages, self.scales)).sum(-2) + gated
