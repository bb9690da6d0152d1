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
from distrib.data.rows import Rows
from distrib.kernels import gather
from distrib.kernels.distance_correlation import Samples
from distrib.kernels.index import Index
from distrib.models import dependence
from distrib.models.batch import Batch, Draw, Ids
from distrib.models.losses import softmax
from distrib.models.method import CosineMethod, CosineOptions
from distrib.models.scoring import Read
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
        others = {f"other_{side}": Ids(side, self._others(rows, side), (f"popularity_{side}",)) for side in SIDES}
        return super().draw(rows) | dependence.probe(rows) | others

    def loss(self, batch: Batch) -> Tensor:
        options = self.options
        u_r, i_r, j_r = batch.pick("user", "user"), batch.pick("item", "item"), batch.pick("item", "negative")
        u_p, other_u_p = (batch.pick("popularity_user", ids) for ids in ("user", "other_user"))
        i_p, other_i_p, j_p = (batch.pick("popularity_item", ids) for ids in ("item", "other_item", "negative"))
        u, i, j = (u_r, u_p), (i_r, i_p), (j_r, j_p)
        loss = (
            softmax(u_r, i_r, j_r)
            + options.alpha * softmax(u_p, i_p, j_p)
            + options.lambda1 * softmax((u_r, other_u_p), i, j)
            + options.lambda1 * softmax(u, (i_r, other_i_p), j)
        ).mean(batch, options.temperature)
        if options.lambda2 and len(batch["probe_weights"]):
            samples = [
                Samples(batch.pick(side, f"probed_{side}"), batch.pick(f"popularity_{side}", f"probed_{side}"))
                for side in SIDES
            ]
            loss = loss + dependence.MEASURES[options.discrepancy](samples, options.lambda2 * batch["probe_weights"])
        return loss

    def item_traits(self, read: Read, items: np.ndarray) -> dict[str, Tensor]:
        cosine = torch.cosine_similarity(read("item"), read("popularity_item"))
        return {"angle": cosine.clamp(-1, 1).acos().rad2deg()}

    def _others(self, rows: Rows, side: Side) -> Tensor:
        """[G, g]: whose popularity vector each row borrows."""
        own = rows.users if side == "user" else rows.items
        draws = rows.uniform(f"other {side}", own.shape[1])
        if self.options.augmentation == "permute":
            return gather.in_order_of(draws, own)
        ordered, starts, counts = self._lenders[side]
        return ordered[(starts[own] + (draws * counts[own]).long()) % len(ordered)]

    @cached_property
    def _lenders(self) -> dict[Side, tuple[Index, Index, Index]]:
        """For each side: the nodes from head to tail, and the start and length of the run that each borrows from."""
        found = {}
        for side in SIDES:
            thirds = self.history.thirds(side)
            ordered = thirds.argsort(kind="stable")
            bounds = thirds[ordered].searchsorted([HEAD, MID, TAIL, TAIL + 1])
            if self.options.augmentation == "other":
                # The nodes after the row's own third, wrapping round to those before it.
                starts, counts = bounds[thirds + 1], len(ordered) - np.diff(bounds)[thirds]
            else:
                third = np.full_like(thirds, HEAD if self.options.augmentation == "head" else TAIL)
                starts, counts = bounds[third], np.diff(bounds)[third]
            found[side] = Index(ordered), Index(starts), Index(counts)
        return found
