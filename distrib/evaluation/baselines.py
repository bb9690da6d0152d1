"""What a sceptic would serve instead of a model: `popular`, and `buy_again` where a user's own items can be hits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from distrib.data.dataset import NANOSECONDS, Dataset
from distrib.data.history import History
from distrib.evaluation.scoring import ListSource
from distrib.evaluation.shift import shifted_ndcg
from distrib.evaluation.truth import Truth
from distrib.parallel.world import World
from distrib.ranking.ranker import FixedRanker, Lists

POPULAR, BUY_AGAIN = "popular", "buy_again"
# As shares of the history's span, where no period can choose them.
_DEFAULT_HALF_LIVES = {POPULAR: 2.0**-5, BUY_AGAIN: 2.0**-2}
_MOST_USERS = {POPULAR: 10_000, BUY_AGAIN: 2_000}
# A later period with fewer users leaves the half-lives as they were.
_FEWEST_USERS = 50
# The shortest half-life that is tried is 2^−9 of the history, or 2^−6 of the period if that is less.
_HALVINGS, _HALVINGS_OF_PERIOD, _MOST_HALVINGS = 9, 6, 20
# Roughly, the standard deviation of a user's NDCG between two half-lives, over the root of the mean NDCG.
_SPREAD_OF_DIFFERENCES = 0.25
# In standard errors, so that a period with few users leaves a half-life near where it was.
_COST_OF_A_HALVING = 0.5

HalfLives = dict[str, float | None]  # seconds, by baseline; None is the plain count


@dataclass(frozen=True)
class Baselines:
    """Their half-lives walk through time as a model does: each period's are chosen on the period before it.

    All ranks call its functions together.
    """

    half_lives: HalfLives

    @classmethod
    def default(cls, history: History) -> "Baselines":
        dataset = history.dataset
        # An item that was only viewed is not masked under `seen=`.
        comes_back = dataset.repeats or dataset.indexes["train"].seen is not None
        names = [POPULAR, BUY_AGAIN] if comes_back else [POPULAR]
        return cls({name: _DEFAULT_HALF_LIVES[name] * history.span_seconds or None for name in names})

    @classmethod
    def validated(cls, history: History, world: World) -> "Baselines":
        """For the validation split and the one after it. `history` is the train split."""
        default = cls.default(history)
        if "valid" not in history.dataset.splits or not history.span_seconds:
            return default
        truth = Truth(history.dataset, "valid")
        truth.survey(world)
        return default._chosen(history, truth, world, is_first=True) if len(truth.users()) else default

    @classmethod
    def before(cls, dataset: Dataset, split: str, world: World) -> "Baselines":
        """As a run on this dataset has them when it scores `split`."""
        baselines = cls.validated(History(dataset, ["train"]), world)
        for period in dataset.splits[2 : dataset.splits.index(split)]:
            baselines = baselines.after(Truth(dataset, period), world)
        return baselines

    def after(self, truth: Truth, world: World) -> "Baselines":
        """For the period that follows this one."""
        dataset = truth.dataset
        truth.survey(world)
        if not (dataset.has_periods and len(truth.users()) >= _FEWEST_USERS):
            return self
        return self._chosen(History(dataset, truth.learnt), truth, world, is_first=False)

    def rankers(self, history: History, world: World) -> dict[str, ListSource]:
        popular = FixedRanker.popular(history, world, self.half_lives[POPULAR])
        return {
            name: popular if name == POPULAR else BuyAgain(popular, half_life)
            for name, half_life in self.half_lives.items()
        }

    def _chosen(self, history: History, truth: Truth, world: World, is_first: bool) -> "Baselines":
        chosen: HalfLives = {}
        for name, current in self.half_lives.items():
            earlier = None if is_first else current
            candidates, users = _ladder(history, truth, earlier), truth.users(_MOST_USERS[name])
            rankers = _rankers(history, world, candidates, chosen)
            scores = np.concatenate([shifted_ndcg(ranker, truth, users, [0.0]) for ranker in rankers])
            if None in candidates:
                chosen[name] = candidates[int(scores.argmax())]
            else:
                chosen[name] = _centre(np.log2(np.array(candidates)), scores, len(users), earlier)
        return Baselines(chosen)


def _rankers(
    history: History, world: World, half_lives: Sequence[float | None], chosen: HalfLives
) -> Iterator[ListSource]:
    """`popular` at each half-life or, once its own is `chosen`, `buy_again`."""
    if POPULAR in chosen:
        popular = FixedRanker.popular(history, world, chosen[POPULAR])
        return (BuyAgain(popular, half_life) for half_life in half_lives)
    with history.divided(world.node):
        counts = history.decayed_counts_at(half_lives)
    return (FixedRanker(history, world, np.arange(history.num_items), each) for each in counts)


def _ladder(history: History, truth: Truth, earlier: float | None) -> Sequence[float | None]:
    """The half-lives to try. Where there is an earlier one, only every other, counted from it."""
    span, dataset = history.span_seconds, truth.dataset
    if not (span and dataset.has_periods):
        return [None, *(span * 2.0**-power for power in range(1, _HALVINGS + 1) if span)]
    first, last = dataset.time_spans[truth.split]
    wanted = math.log2(span * NANOSECONDS / max(last - first, 1)) + _HALVINGS_OF_PERIOD
    halvings = round(min(max(_HALVINGS, wanted), _MOST_HALVINGS))
    if not earlier:
        return [span * 2.0**-power for power in range(-1, halvings + 1)]
    place = round(math.log2(span / earlier))
    return [earlier * 2.0 ** (place - power) for power in range(-1, halvings + 1) if (place - power) % 2 == 0]


def _centre(logs: np.ndarray, scores: np.ndarray, num_users: int, earlier: float | None) -> float:
    """The geometric mean of the half-lives that score about as well as the best, drawn towards the earlier one.

    Scores often have a plateau, where one user more could move the best from one end to the other.
    """
    noise = _SPREAD_OF_DIFFERENCES * math.sqrt(max(scores.max(), 1 / num_users) / num_users)
    evidence = scores / noise - (_COST_OF_A_HALVING * np.abs(logs - math.log2(earlier)) if earlier else 0)
    return float(f"{2 ** np.average(logs, weights=np.exp(evidence - evidence.max())):.4g}")


class BuyAgain:
    """Each user's own items by their decayed counts, and then `popular`'s list."""

    def __init__(self, popular: FixedRanker, half_life: float | None) -> None:
        self.history, self.world = popular.history, popular.world
        self._popular, self._half_life = popular, half_life

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        filler, users = self._popular.top(users, k, masked), self.world.share(users)
        rows, items, counts = self._own_rows(users, masked)
        filled, places = np.nonzero(filler.items >= 0)
        keys = np.concatenate([rows << 32 | items, filled << 32 | filler.items[filled, places]])
        keys, pairs = np.unique(keys, return_inverse=True)
        rows, items, counts = keys >> 32, keys & 0xFFFFFFFF, np.bincount(pairs[: len(counts)], counts, len(keys))
        order = np.lexsort((-self._popular.pair_scores(users, rows, items), -counts, rows))
        places = np.arange(len(rows)) - rows.searchsorted(rows)
        order, places = order[places < k], places[places < k]
        listed, scores = np.full(filler.items.shape, -1), np.full(filler.items.shape, -np.inf)
        listed[rows[order], places], scores[rows[order], places] = items[order], counts[order]
        return Lists(listed, scores, filler.fallback)

    def _own_rows(self, users: np.ndarray, masked: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each liked row of these users: its user's place, its item and its decayed weight."""
        history = self.history
        own = history.of_users(users)
        rows, items = own.owners, own.items.astype(np.int64)
        weights = own.weights_or_ones.astype(np.float64)
        if self._half_life and own.times is not None:
            halvings = (history.end_time - own.times) / (self._half_life * NANOSECONDS)
            # However old it is, an item of the user's own stays above 0, and so before the rest.
            weights *= np.exp2(-np.minimum(halvings, 900))
        if not masked:
            return rows, items, weights
        kept = ~History(history.dataset, masked).seen_own(users[rows], items[:, None], flagged=True)[:, 0]
        return rows[kept], items[kept], weights[kept]
