"""A finished run's scores, computed again for all users: on what it held out, or on a further log."""

import itertools
from collections.abc import Sequence

from distrib.errors import UserError
from distrib.evaluation import results
from distrib.evaluation.results import Results
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.runs.run import Run
from distrib.training import nights


def score_held_out(run: Run, popularity: float, ks: Sequence[int], world: World) -> Results:
    """Each split is scored by the latest of the run's models that has not learnt it."""
    dial, held_out = run.dial + popularity, run.dataset.splits[1:]
    if not held_out:
        raise UserError(f"{run.path} holds no rows out, so there is nothing to score")
    if run.manifest.updated_from:
        ranker = Ranker(run.scorer("before", world)).dialed(dial)
        return _as_before(nights.score_night(ranker, run.options.method.name, run.baselines, ks, None))
    scores: Results = {}
    for role, splits in itertools.groupby(held_out, run.role_for):
        scores = results.merged(
            scores, results.score_model(run.scorer(role, world), dial, run.baselines, [*splits], ks)
        )
    return scores


def _as_before(night: nights.Night) -> Results:
    return {"before": night["scores"], "lift": night["lift"]}
