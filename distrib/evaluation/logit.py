"""A multinomial logit over each user's candidates, in which a term's weight is linear in the user's traits."""

from typing import NamedTuple

import torch
from torch import Tensor

from distrib.parallel.world import World

_LEAST_VARIANCE = 1e-8
# The first trait is 1. The others have many weights, each of which matters less, so their prior is this much stronger.
_PRIOR_OF_SLOPES = 3.0
_MOST_STEPS, _MOST_HALVINGS, _SMALLEST_GAIN = 20, 10, 5e-2


class Choices(NamedTuple):
    """One rank's n users, with C candidates each."""

    values: Tensor  # [n, C, terms]
    traits: Tensor  # [n, traits]
    gains: Tensor  # [n, C]: how much of a hit each is
    is_present: Tensor  # [n, C]
    can_hit: Tensor  # [n, C]: the others only show how far the terms vary


def fit_logit(
    choices: Choices, earlier: Tensor, earlier_hits: float, prior_hits: Tensor, world: World
) -> tuple[Tensor, float]:
    """The weights [traits, terms] and the hits that they rest on, by Newton's method. All ranks call it together.

    Each of the `earlier` weights counts as its term's `prior_hits`, and together they count as `earlier_hits` of
    these. A term that never varies keeps its weights.
    """

    def total(own: Tensor) -> Tensor:
        return torch.from_numpy(world.sum(own.double().reshape(-1).cpu().numpy())).view(own.shape)

    values, traits, gains, is_present, can_hit = choices
    shares, masses = (is_present / is_present.sum(1, keepdim=True)).unsqueeze(1), gains.sum(1, keepdim=True)
    values = values - shares @ values
    variances = total((shares @ values.square()).double().sum((0, 1))) / total(torch.tensor(len(values)))
    varies, hits = variances > _LEAST_VARIANCE, float(total(masses.double().sum()))
    values, prior = values[..., varies.to(values.device)].mT.contiguous(), earlier[:, varies].double()
    found, absent = (values @ gains.unsqueeze(2))[..., 0], can_hit.float().log()
    by_traits, size = (traits.unsqueeze(2) * traits.unsqueeze(1)).flatten(1).double(), prior.numel()

    def evaluated(weights: Tensor) -> tuple[float, Tensor]:
        """The hits' loss, and the candidates' scores."""
        own = traits @ weights.to(traits)
        scores = (own.unsqueeze(1) @ values)[:, 0] + absent
        return float(total((scores.logsumexp(1) * masses[:, 0] - (own * found).sum(1)).double().sum())), scores

    def derivatives(scores: Tensor) -> tuple[Tensor, Tensor]:
        weighted = values * scores.softmax(1).unsqueeze(1)
        means = weighted.sum(2)
        spreads = (weighted @ values.mT - means.unsqueeze(2) * means.unsqueeze(1)).flatten(1) * masses
        curvature = total(by_traits.T @ spreads.double()).view(len(prior), len(prior), prior.shape[1], -1)
        gradient = total(traits.T.double() @ (means * masses - found).double())
        return gradient.flatten(), curvature.transpose(1, 2).reshape(size, size)

    by_trait = torch.tensor([1.0, *[_PRIOR_OF_SLOPES] * (len(prior) - 1)])
    weights, stiffness, (best, scores) = prior, None, evaluated(prior)
    for _ in range(_MOST_STEPS if size else 0):
        gradient, curvature = derivatives(scores)
        if stiffness is None:
            # Earlier periods are taken to have told the terms apart as this one does.
            stiffness = (by_trait[:, None] * (prior_hits * variances)[varies]).flatten().diag() + curvature * (
                earlier_hits / hits
            )
        gradient = gradient + stiffness @ (weights - prior).flatten()
        step = torch.linalg.solve(curvature + stiffness, gradient).view_as(prior)
        if gradient @ step.flatten() < _SMALLEST_GAIN:
            weights = weights - step
            break
        for _ in range(_MOST_HALVINGS):
            (tried, tried_scores), moved = evaluated(weights - step), (weights - step - prior).flatten()
            if (tried := tried + float(moved @ stiffness @ moved) / 2) < best:
                weights, best, scores = weights - step, tried, tried_scores
                break
            step /= 2
    fitted = earlier.clone()
    fitted[:, varies] = weights.float()
    return fitted, earlier_hits + hits
