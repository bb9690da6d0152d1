"""Fits the weights of a blended score on a split that the model has not learnt.

The model lists candidates for a sample of the split's users. A multinomial logit then says which weights make the
candidates that were hits most likely. It is convex, and is drawn towards the weights that earlier periods gave.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.data import rows_by_user
from distrib.data.user_histories import UserHistories
from distrib.evaluation import metrics
from distrib.evaluation.logit import Choices, fit_logit
from distrib.evaluation.selection import SelectOptions, flattening_for
from distrib.evaluation.shift import item_weights
from distrib.evaluation.truth import Truth
from distrib.evaluation.visits import Visits
from distrib.models.signals.blend import KINDS, RETURNING, VISITING, Blend
from distrib.ranking.ranker import Ranker
from distrib.ranking.scorer import Scorer

# With fewer users who have a hit among their candidates, the weights stay as they are.
FEWEST_USERS = 50
_MOST_USERS, _MOST_VISITS = 4000, 2000
_CANDIDATES, _NEW_CANDIDATES = 200, 30
_HALVINGS_IN_SPLIT = 2
# A period's hits count this much of the next period's.
_SHARE_OF_EARLIER = 0.6
_USERS_AT_ONCE = 512


class _Cases(NamedTuple):
    users: np.ndarray  # −1 for one whose past the model is not given
    hits: np.ndarray  # ascending: the user's place << 32 | item
    weights: np.ndarray  # of each hit
    shown: UserHistories | None = None  # rows of the split that the model is given
    left_out: UserHistories | None = None


def calibrate(scorer: Scorer, split: str, options: SelectOptions) -> bool:
    """Changes the method's weights in place, and says whether it has. All ranks call it together."""
    history, blend, world = scorer.history, scorer.method.blend, scorer.world
    if blend is None or not options.calibrate:
        return False
    truth = Truth(history.dataset, split)
    truth.survey(world)
    if len(truth.users()) < FEWEST_USERS:
        return False
    cases = {RETURNING: _returns(scorer, truth)}
    if history.dataset.has_periods:
        cases[VISITING] = _visits(scorer, truth)
    is_new = np.arange(history.dataset.num_items) >= history.num_items
    rankers = [(Ranker(scorer, allowed=~is_new), _CANDIDATES)]
    if len(scorer.rankable) > history.num_items:
        # Listed apart, or a low weight would keep them from ever being tried.
        rankers.append((Ranker(scorer, allowed=is_new), _NEW_CANDIDATES))
    fitted, prior_hits = {}, torch.tensor([term.prior_hits for term in blend.terms])
    for kind, own in cases.items():
        if len(own.users) >= FEWEST_USERS:
            choices = _choices(scorer, blend, rankers, own, truth, flattening_for(history, split, options))
            if world.sum(np.array([len(choices.gains)]))[0] >= FEWEST_USERS:
                earlier = blend.weights[KINDS.index(kind)].cpu(), blend.hits[kind] * _SHARE_OF_EARLIER
                fitted[kind] = fit_logit(choices, *earlier, prior_hits, world)
    # Only now, as the rankers' items follow from the weights that there were.
    for kind, (weights, hits) in fitted.items():
        blend.weights[KINDS.index(kind)], blend.hits[kind] = weights, hits
    return bool(fitted)


def _returns(scorer: Scorer, truth: Truth) -> _Cases:
    """Users are known by their past alone. Lists are soon made anew, so the split's first rows count most."""
    users = truth.users(_MOST_USERS, below=scorer.history.num_users)
    hits = _hits(truth, users)
    weights = np.ones(len(hits))
    if truth.dataset.has_periods and len((rows := rows_by_user.liked(truth.dataset, (truth.split,), users)).items):
        assert rows.times is not None
        keys, first = np.unique(rows.owners << 32 | rows.items, return_index=True)
        times = rows.times[first[keys.searchsorted(hits).clip(max=len(keys) - 1)]]
        weights = np.exp2(-_HALVINGS_IN_SPLIT * np.sort(rows.times).searchsorted(times) / len(rows.times))
    return _Cases(users, hits, weights)


def _visits(scorer: Scorer, truth: Truth) -> _Cases:
    """Users are shown their first few rows of the split, and the rest are to be found. Half come as strangers."""
    history, visits = scorer.history, Visits(truth, _MOST_VISITS, scorer.is_rankable)
    users = visits.users()
    shown, hits = visits.shown(users), _hits(visits, users)
    assert shown.times is not None
    shown = dataclasses.replace(shown, times=shown.times.clip(min=history.end_time + 1))
    # What a stranger really had before is no hit, so it must be no candidate.
    left_out = None if truth.dataset.lists_own_items else history.of_users(users).followed_by(shown)
    is_stranger = (users >= history.num_users) | (np.arange(len(users)) % 2 == 0)
    return _Cases(np.where(is_stranger, -1, users), hits, np.ones(len(hits)), shown, left_out)


def _hits(truth: Truth, users: np.ndarray) -> np.ndarray:
    pairs = truth.pairs(users)
    return (pairs.rows << 32 | pairs.items)[pairs.liked]


def _choices(
    scorer: Scorer,
    blend: Blend,
    rankers: list[tuple[Ranker, int]],
    cases: _Cases,
    truth: Truth,
    flattening: list[float],
) -> Choices:
    """Of this rank's users who have a hit among their candidates."""
    history, world = scorer.history, scorer.world
    lists = [ranker.top(cases.users, k, truth.masked, cases.shown, cases.left_out) for ranker, k in rankers]
    items = np.hstack([each.items for each in lists])
    own = world.share(np.arange(len(cases.users)))
    keys, asked = cases.hits, own[:, None] << 32 | items
    places = keys.searchsorted(asked).clip(max=len(keys) - 1)
    gains = np.where(keys[places] == asked, _gains(cases, history.item_counts, flattening)[places], 0)
    has_hit = np.flatnonzero(gains.any(1))
    histories = history.of_users(cases.users[own[has_hit]])
    if cases.shown is not None:
        histories = histories.followed_by(cases.shown.take(own[has_hit]))
    items, values, traits = items[has_hit], list[Tensor](), list[Tensor]()
    # Reads may be collective, so every rank makes the same number.
    for some in np.array_split(np.arange(len(items)), int(world.max(np.array([len(items)]))[0]) // _USERS_AT_ONCE + 1):
        rows = scorer.rows_of(histories.take(some))
        with torch.no_grad():
            values.append(blend.values(scorer.read_at, scorer.pick, rows, items[some]))
        traits.append(blend.traits(rows))
    can_hit = items >= 0
    if cases.shown is not None and not history.dataset.repeats:
        # A pair's rows have become one, so nothing says whether a shown item was wanted again.
        can_hit &= ~np.isin(asked[has_hit], cases.shown.owners << 32 | cases.shown.items)
    arrays = gains[has_hit].astype(np.float32), items >= 0, can_hit
    rest = (torch.from_numpy(each).to(world.device) for each in arrays)
    return Choices(torch.cat(values), torch.cat(traits), *rest)


def _gains(cases: _Cases, counts: np.ndarray, flattening: list[float]) -> np.ndarray:
    """What finding each hit adds to the NDCG, as a mean over the shifts. No user has more than a list can hold."""
    sizes = np.bincount(cases.hits >> 32)[cases.hits >> 32]
    listed = np.minimum(sizes, metrics.K)
    shifts = [cases.weights * item_weights(counts, cases.hits & 0xFFFFFFFF, power) for power in flattening]
    by_item = np.mean([each / np.average(each, weights=1 / sizes) for each in shifts], axis=0)
    return by_item * listed / sizes / metrics.ideal_gain(listed)
