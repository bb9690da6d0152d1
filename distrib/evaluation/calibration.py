"""Fits the few weights of a blended score on a split that the model has not learnt.

The model lists candidates for a sample of the split's users. A multinomial logit then says which weights make the
candidates that were hits most likely. It is convex, and is drawn towards the weights that the model had.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.data.batches import Block, joined, offsets_of, order_by, size, take
from distrib.data.user_histories import UserHistories
from distrib.evaluation import metrics
from distrib.evaluation.selection import SelectOptions, flattening_for
from distrib.evaluation.shift import item_weights
from distrib.evaluation.truth import Truth
from distrib.models.robust.blend import RETURNING, VISITING, Blended
from distrib.models.robust.signals import NAMES, lists_own_items
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.ranking.scorer import Scorer

# With fewer users who have a hit among their candidates, the weights stay as they are.
FEWEST_USERS = 50
_MOST_USERS, _MOST_VISITS = 4000, 2000
_CANDIDATES, _NEW_CANDIDATES = 200, 30
_ROWS_SHOWN = 3
_HALVINGS_IN_SPLIT = 4
# The earlier weights count as much as this many hits.
_PRIOR_HITS = 50
# That of `new` counts less, so that new items' selling little lowers them all and does not blur their order.
_PRIOR_HITS_OF_NEW = 2
_LEAST_VARIANCE = 1e-8
_USERS_AT_ONCE = 512
_MOST_STEPS, _MOST_HALVINGS, _SMALLEST_GAIN = 20, 10, 1e-2


class _Cases(NamedTuple):
    users: np.ndarray  # −1 for one whose past the model is not given
    hits: np.ndarray  # ascending: the user's place << 32 | item
    weights: np.ndarray  # of each hit
    shown: UserHistories | None = None  # rows of the split that the model is given
    left_out: UserHistories | None = None


def calibrate(scorer: Scorer, split: str, options: SelectOptions) -> None:
    """Changes the method's weights in place, if it has any. All ranks call it together."""
    history, method = scorer.history, scorer.method
    truth = Truth(history.dataset, split)
    if not (options.calibrate and isinstance(method, Blended)) or len(truth.users()) < FEWEST_USERS:
        return
    cases = {RETURNING: _returns(scorer, truth)}
    if _is_later(truth):
        cases[VISITING] = _visits(scorer, truth)
    is_new = np.arange(history.dataset.num_items) >= history.num_items
    rankers = [(Ranker(scorer, allowed=~is_new), _CANDIDATES)]
    if len(scorer.rankable) > history.num_items:
        # Listed apart, or a low weight would keep them from ever being tried.
        rankers.append((Ranker(scorer, allowed=is_new), _NEW_CANDIDATES))
    fitted = method.blend.weights.clone()
    firmness = torch.full((fitted[0].numel(),), _PRIOR_HITS)
    firmness[NAMES.index("new")] = _PRIOR_HITS_OF_NEW
    for kind, own in cases.items():
        if len(own.users) >= FEWEST_USERS:
            choices = _choices(scorer, rankers, own, truth, flattening_for(history, split, options))
            fitted[kind] = _fit(*choices, fitted[kind].flatten().cpu(), firmness, scorer.world).view(2, -1)
    method.blend.weights.copy_(fitted)


def _returns(scorer: Scorer, truth: Truth) -> _Cases:
    """Users are known by their past alone. Lists are soon made anew, so the split's first rows count most."""
    users = truth.users(_MOST_USERS, below=scorer.history.num_users)
    hits = _hits(truth, users)
    weights = np.ones(len(hits))
    if _is_later(truth) and size(rows := _rows(truth, users)):
        keys, first = np.unique(rows["key"], return_index=True)
        times = rows["time"][first[keys.searchsorted(hits).clip(max=len(keys) - 1)]]
        weights = np.exp2(-_HALVINGS_IN_SPLIT * rows["time"].searchsorted(times) / len(rows["time"]))
    return _Cases(users, hits, weights)


def _visits(scorer: Scorer, truth: Truth) -> _Cases:
    """Users are shown their first few rows of the split, and the rest are to be found. Half come as strangers."""
    history, users = scorer.history, truth.users(10 * _MOST_VISITS)
    rows = _rows(truth, users)
    # The order of the codes says nothing of rows at one time.
    shuffled = (rows["item"].astype(np.int64) + rows["user"]) * 2654435761 % 2**16
    rows = take(rows, order_by(rows["user"], rows["time"], shuffled))
    owners = rows["key"] >> 32
    lengths = np.bincount(owners, minlength=len(users))
    is_early = np.arange(len(owners)) - offsets_of(lengths)[owners] < np.minimum(lengths - 1, _ROWS_SHOWN)[owners]
    hits = np.intersect1d(_hits(truth, users), rows["key"][~is_early])
    rows = take(rows, is_early & scorer.is_rankable[rows["item"]])
    offsets = offsets_of(np.bincount(rows["key"] >> 32, minlength=len(users)))
    kept = np.intersect1d(hits >> 32, rows["key"] >> 32)
    kept = kept[:: len(kept) // _MOST_VISITS + 1]
    hits, users = hits[np.isin(hits >> 32, kept)], users[kept]
    hits = kept.searchsorted(hits >> 32) << 32 | hits & 0xFFFFFFFF
    times = rows["time"].clip(min=history.end_time + 1)
    shown = UserHistories(offsets, rows["item"], times, rows.get("weight")).take(kept)
    # What a stranger really had before is no hit, so it must be no candidate.
    left_out = None if lists_own_items(truth.dataset) else history.of_users(users).followed_by(shown)
    is_stranger = (users >= history.num_users) | (np.arange(len(kept)) % 2 == 0)
    return _Cases(np.where(is_stranger, -1, users), hits, np.ones(len(hits)), shown, left_out)


def _is_later(truth: Truth) -> bool:
    return truth.dataset.is_walked and truth.dataset.has_times


def _hits(truth: Truth, users: np.ndarray) -> np.ndarray:
    pairs = truth.pairs(users)
    return (pairs.rows << 32 | pairs.items)[pairs.liked]


def _rows(truth: Truth, users: np.ndarray) -> Block:
    """These users' liked rows of the split, in time order. `key` is the user's place << 32 | item."""
    batches = truth.dataset.rows(
        [truth.split], ["user", "item", "time", "liked", *["weight"] * truth.dataset.has_weights]
    )
    rows = joined([take(batch, batch["liked"] & np.isin(batch["user"], users)) for batch in batches])
    return rows | {"key": users.searchsorted(rows["user"]) << 32 | rows["item"]}


def _choices(
    scorer: Scorer, rankers: list[tuple[Ranker, int]], cases: _Cases, truth: Truth, flattening: list[float]
) -> tuple[Tensor, Tensor, Tensor]:
    """For this rank's users who have a hit among them: the candidates' signals [n, C, F], gains and presence [n, C]."""
    method, history, world = scorer.method, scorer.history, scorer.world
    assert isinstance(method, Blended)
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
    items, parts = items[has_hit], []
    # Reads are collective, so every rank makes the same number.
    for some in np.array_split(np.arange(len(items)), int(world.max(np.array([len(items)]))[0]) // _USERS_AT_ONCE + 1):
        with torch.no_grad():
            parts.append(method.signals(scorer.read_at, histories.take(some), items[some].clip(min=0)).cpu())
    signals = torch.cat(parts)
    sloped = signals * torch.from_numpy(method.blend.slopes(histories))[:, None, None]
    return torch.cat([signals, sloped], 2), torch.from_numpy(gains[has_hit]).float(), torch.from_numpy(items >= 0)


def _gains(cases: _Cases, counts: np.ndarray, flattening: list[float]) -> np.ndarray:
    """What finding each hit adds to the NDCG, as a mean over the shifts. No user has more than a list can hold."""
    sizes = np.bincount(cases.hits >> 32)[cases.hits >> 32]
    listed = np.minimum(sizes, metrics.K)
    shifts = [cases.weights * item_weights(counts, cases.hits & 0xFFFFFFFF, power) for power in flattening]
    by_item = np.mean([each / np.average(each, weights=1 / sizes) for each in shifts], axis=0)
    return by_item * listed / sizes / metrics.ideal_gain(listed)


def _fit(signals: Tensor, gains: Tensor, is_present: Tensor, prior: Tensor, firmness: Tensor, world: World) -> Tensor:
    """Newton's method. A signal that never varies keeps its weight."""

    def total(own: Tensor) -> Tensor:
        return torch.from_numpy(world.sum(own.double().reshape(-1).numpy())).view(own.shape)

    count = total(torch.tensor(len(signals))).item()
    if count < FEWEST_USERS:
        return prior
    shares = (is_present / is_present.sum(1, keepdim=True)).unsqueeze(1)
    signals = signals - shares @ signals
    variances = total((shares @ signals.square()).sum((0, 1))) / count
    fitted, varies = prior.clone(), variances > _LEAST_VARIANCE
    signals, stiffness, prior = signals[..., varies], (firmness * variances)[varies], prior[varies].double()
    masses, flat = gains.sum(1, keepdim=True), signals.flatten(0, 1)
    found, absent = total((gains.unsqueeze(1) @ signals).double().sum((0, 1))), is_present.float().log()

    def loss(weights: Tensor) -> float:
        expected = total(((signals @ weights.float() + absent).logsumexp(1) * masses[:, 0]).double().sum())
        return float(expected - found @ weights + stiffness @ (weights - prior).square() / 2)

    weights, best = prior, loss(prior)
    for _ in range(_MOST_STEPS):
        chances = (signals @ weights.float() + absent).softmax(1)
        means = (chances.unsqueeze(1) @ signals)[:, 0].double()
        gradient = total((means * masses).sum(0)) - found + stiffness * (weights - prior)
        curvature = total((flat * (chances * masses).view(-1, 1)).T @ flat - (means * masses).T @ means)
        step = torch.linalg.solve(curvature + stiffness.diag(), gradient)
        if gradient @ step < _SMALLEST_GAIN:
            weights = weights - step
            break
        for _ in range(_MOST_HALVINGS):
            if (tried := loss(weights - step)) < best:
                weights, best = weights - step, tried
                break
            step /= 2
    fitted[varies] = weights.float()
    return fitted
