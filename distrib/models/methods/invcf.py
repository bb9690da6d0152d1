"""InvCF (Zhang et al., WWW 2023): preference vectors that still predict when the popularity vectors are swapped.

The preference encoder maps ids to u_r and i_r; the popularity encoder maps counts to u_p and i_p. With ‖ for
concatenation, u = u_r‖u_p, i = i_r‖i_p, and ' for another row's vector:

    L = SM(u_r, i_r) + α·SM(u_p, i_p) + λ1·[SM(u_r‖u'_p, i) + SM(u, i_r‖i'_p)] + λ2·[dCor(u_r, u_p) + dCor(i_r, i_p)]

Ranking is by the cosine of u_r and i_r.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import SIDES, Side
from distrib.data.history import HEAD, MID, TAIL
from distrib.data.stream import Rows
from distrib.models import dependence
from distrib.models.batch import Batch, Draw, Ids
from distrib.models.losses import dot, inverse_norm
from distrib.models.method import CosineMethod, CosineOptions, Read
from distrib.models.sampled_softmax import sampled_softmax
from distrib.models.table import Table
from distrib.options import option


@dataclass(kw_only=True)
class InvCFOptions(CosineOptions):
    alpha: float = option("α, the weight of the popularity encoder's own loss.", 1.0, minimum=0)
    lambda1: float = option("λ1, the weight of the augmented losses; 0 is InvCF-i.", 1.0, minimum=0)
    lambda2: float = option("λ2, the weight of the discrepancy; 0 is InvCF-d.", 0.001, minimum=0)
    augmentation: str = option(
        "Where swapped popularity vectors come from: the group, the head or tail third, or the other two thirds.",
        "permute",
        choices=("permute", "head", "tail", "other"),
    )
    discrepancy: str = option("What keeps the two encoders apart.", "dcor", choices=tuple(dependence.MEASURES))


class InvCF(CosineMethod):
    Options = InvCFOptions

    def tables(self) -> list[Table]:
        return [*self.encoder(), *self.encoder("popularity_", by_count=True)]

    def draw(self, rows: Rows) -> Draw:
        swapped = {f"other_{side}": Ids(side, self._others(rows, side)) for side in SIDES}
        return super().draw(rows) | swapped | dependence.probe(rows)

    def loss(self, batch: Batch) -> Tensor:
        options = self.options
        u_r, u_p = batch.vectors("user", "user"), batch.vectors("popularity_user", "user")  # [G, g, D]
        i_r, i_p = batch.vectors("item", "item"), batch.vectors("popularity_item", "item")
        j_r, j_p = batch.vectors("item", "negative"), batch.vectors("popularity_item", "negative")  # [G, N, D]
        other_u_p = batch.vectors("popularity_user", "other_user")
        other_i_p = batch.vectors("popularity_item", "other_item")

        def softmax(positive: Tensor, negatives: Tensor, uu: Tensor, ii: Tensor, jj: Tensor) -> Tensor:
            """SM from u·i, u·j and the squared norms. A concatenation's are the sums of its halves'."""
            scale = inverse_norm(uu) / options.temperature
            logit = positive * scale * inverse_norm(ii)
            return sampled_softmax(logit, negatives, scale, inverse_norm(jj), batch["seen"])

        ui_r, uj_r, uu_r, ii_r, jj_r = dot(u_r, i_r), u_r @ j_r.mT, dot(u_r, u_r), dot(i_r, i_r), dot(j_r, j_r)
        ui_p, uj_p, uu_p, ii_p, jj_p = dot(u_p, i_p), u_p @ j_p.mT, dot(u_p, u_p), dot(i_p, i_p), dot(j_p, j_p)
        losses = softmax(ui_r, uj_r, uu_r, ii_r, jj_r) + options.alpha * softmax(ui_p, uj_p, uu_p, ii_p, jj_p)
        if options.lambda1:
            jj = jj_r + jj_p
            uj_swapped = torch.baddbmm(uj_r, other_u_p, j_p.mT)
            user_swapped = softmax(
                ui_r + dot(other_u_p, i_p), uj_swapped, uu_r + dot(other_u_p, other_u_p), ii_r + ii_p, jj
            )
            item_swapped = softmax(
                ui_r + dot(u_p, other_i_p), uj_r + uj_p, uu_r + uu_p, ii_r + dot(other_i_p, other_i_p), jj
            )
            losses = losses + options.lambda1 * (user_swapped + item_swapped)
        loss = batch.mean(losses)
        probed = batch["probed"]
        if options.lambda2 and len(probed):
            preference = torch.cat([u_r.index_select(0, probed), i_r.index_select(0, probed)])
            popularity = torch.cat([u_p.index_select(0, probed), i_p.index_select(0, probed)])
            overlap = dependence.MEASURES[options.discrepancy](preference, popularity).view(2, -1)
            loss = loss + options.lambda2 * (overlap * batch["probe_weights"]).sum()
        return loss

    def item_traits(self, read: Read, items: np.ndarray) -> dict[str, Tensor]:
        cosine = torch.cosine_similarity(read("item"), read("popularity_item"))
        return {"angle": cosine.clamp(-1, 1).acos().rad2deg()}

    def _others(self, rows: Rows, side: Side) -> np.ndarray:
        """[G, g]: whose popularity vector each row borrows."""
        own = rows.users if side == "user" else rows.items
        draws = rows.uniform(f"other {side}", own.shape[1])
        if self.options.augmentation == "permute":
            return np.take_along_axis(own, draws.argsort(1), axis=1)
        ordered, bounds, thirds = self._by_third[side]
        if self.options.augmentation == "other":
            # The nodes after the row's own third, wrapping round to those before it.
            start, count = bounds[thirds[own] + 1], len(ordered) - np.diff(bounds)[thirds[own]]
        else:
            third = HEAD if self.options.augmentation == "head" else TAIL
            start, count = bounds[third], bounds[third + 1] - bounds[third]
        return ordered[(start + (draws * count).astype(np.int64)) % len(ordered)]

    @cached_property
    def _by_third(self) -> dict[Side, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each side: the nodes from head to tail, where each third starts among them, and each node's third."""
        found = {}
        for side in SIDES:
            thirds = self.history.thirds(side)
            ordered = thirds.argsort(kind="stable")
            found[side] = ordered, thirds[ordered].searchsorted([HEAD, MID, TAIL, TAIL + 1]), thirds
        return found
