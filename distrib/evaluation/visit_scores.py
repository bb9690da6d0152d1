"""A model's scores on a period's visits, beside baselines that are shown the same first rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.evaluation.baselines import BUY_AGAIN, POPULAR
from distrib.evaluation.lift import lift_of, paired_sums
from distrib.evaluation.periods import mean_over_seeds
from distrib.evaluation.scoring import ListSource, score_users
from distrib.evaluation.truth import Truth
from distrib.evaluation.visits import ROWS_SHOWN, Visits
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.near import neighbours_of
from distrib.ranking.ranker import Lists, Ranker
from distrib.ranking.reranker import Reranker
from distrib.ranking.scorer import Scorer

MODEL, ITEM_TO_ITEM = "model", "item_to_item"
RIVALS = (ITEM_TO_ITEM, POPULAR, BUY_AGAIN)
MOST_VISITS = 5000


def score_visits(
    scorer: Scorer, ranker: Ranker | Reranker, baselines: dict[str, ListSource], truth: Truth, ks: Sequence[int]
) -> dict[str, Any]:
    """The metrics of `model` and of each baseline, its `lift`, and the `sums` that pool lifts. Empty without visits."""
    truth.survey(ranker.world)
    if not truth.dataset.has_periods or not len((visits := Visits(truth, MOST_VISITS)).users()):
        return {}
    rivals = {ITEM_TO_ITEM: _Baseline(baselines[POPULAR], visits, True, _related(scorer))}
    rivals |= {name: _Baseline(each, visits, name == BUY_AGAIN) for name, each in baselines.items()}
    own = score_users(_Shown(ranker, visits), visits, ks)
    theirs = {name: score_users(rival, visits, ks) for name, rival in rivals.items()}
    sums = paired_sums(own.ndcg, {name: scored.ndcg for name, scored in theirs.items()})
    scores = {name: scored.metrics for name, scored in ({MODEL: own} | theirs).items()}
    return scores | {"lift": lift_of(sums), "sums": sums}


def visits_over_seeds(seeds: Sequence[Any]) -> dict[str, Any]:
    if not all(seeds):
        return {}
    mean = mean_over_seeds([seed | {"lift": None} for seed in seeds])
    return mean | {"lift": lift_of(mean["sums"])}


def _related(scorer: Scorer) -> Callable[[UserHistories], np.ndarray]:
    """From some users' rows to those items' neighbours, strongest first."""
    with scorer.history.divided(scorer.world.node):
        neighbours = neighbours_of(scorer.history, scorer.blend or (), scorer.world)

    def of(rows: UserHistories) -> np.ndarray:
        # The baseline reads the times even where the model does not.
        timed = HistoryRows.of(rows, scorer.history.end_time, scorer.world.device)
        items, values = (each.cpu().numpy() for each in neighbours.pairs(timed)[0])
        return np.take_along_axis(items, np.lexsort((items, -values[..., 0])), 1)

    return of


class _Shown:
    """The lists that `history=` would give."""

    def __init__(self, ranker: Ranker | Reranker, visits: Visits) -> None:
        self.history, self.world, self.items = ranker.history, ranker.world, ranker.items
        self._ranker, self._visits = ranker, visits

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        return self._ranker.top(users, k, masked, self._visits.shown(users), self._visits.left_out(users))


class _Baseline:
    """The shown items, latest first, if `lists_shown` and they can be hits; then the `related`; then the filler."""

    def __init__(
        self,
        filler: ListSource,
        visits: Visits,
        lists_shown: bool,
        related: Callable[[UserHistories], np.ndarray] | None = None,
    ) -> None:
        self.history, self.world = filler.history, filler.world
        self._filler, self._visits, self._related = filler, visits, related
        self._lists_shown = lists_shown and visits.shown_can_recur

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        filler, users = self._filler.top(users, k + ROWS_SHOWN, masked), self.world.share(users)
        rows, shown = self._visits.shown(users), np.full((len(users), ROWS_SHOWN), -1)
        shown[rows.owners, rows.offsets[1:][rows.owners] - 1 - np.arange(len(rows.items))] = rows.items
        # The shown items come first even where they are not listed, so that their later copies are dropped.
        first = [shown] if self._lists_shown or not self._visits.shown_can_recur else []
        items = np.hstack([*first, *([self._related(rows)] if self._related else []), filler.items])
        is_listed = np.zeros(items.shape, bool)
        is_listed.flat[np.unique(np.arange(len(users))[:, None] << 32 | items + 1, return_index=True)[1]] = True
        is_listed &= (items >= 0) & (items < self.history.num_items)
        if not self._visits.shown_can_recur:
            is_listed[:, :ROWS_SHOWN] = False
        if masked:
            is_listed &= ~History(self.history.dataset, masked).seen_own(users, items.clip(min=0), flagged=True)
        items = np.take_along_axis(np.where(is_listed, items, -1), (~is_listed).argsort(1, kind="stable")[:, :k], 1)
        return Lists(items, np.zeros(items.shape), filler.fallback)
