"""A finished run's scores, computed again for all users: on what it held out, or on a further log."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from distrib.data.dataset import Dataset
from distrib.errors import UserError
from distrib.evaluation import results
from distrib.evaluation.periods import ScoredPeriod
from distrib.evaluation.results import Results
from distrib.jobs import nights
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.runs.run import Run


def score_held_out(run: Run, popularity: float, ks: Sequence[int], world: World) -> Results:
    """Each split is scored by the latest of the run's models that has not learnt it."""
    dial, held_out = run.dial + popularity, run.dataset.splits[1:]
    if not held_out:
        raise UserError(f"{run.path} holds no rows out, so there is nothing to score; give later rows as data=")
    if run.manifest.updated_from:
        ranker = Ranker(run.scorer("before", world)).dialed(dial)
        return _as_before(nights.score_night(ranker, run.options.method.name, run.baselines, ks, None))
    scores: Results = {}
    for role, splits in itertools.groupby(held_out, run.role_for):
        scores = results.merged(
            scores, results.score_model(run.scorer(role, world), dial, run.baselines, [*splits], ks)
        )
    return scores


def score_further_log(run: Run, log: str, popularity: float, ks: Sequence[int], world: World) -> Results:
    """What an update with that log would record as `before`. Each rank reads the log into a folder of its own."""
    # DuckDB and the training code are loaded only here.
    from distrib.data.preparation.extend import extend
    from distrib.jobs.update import resume_walk
    from distrib.jobs.walk import Walk

    with tempfile.TemporaryDirectory(prefix="popshift-") as scratch:
        folder, learnt = Path(scratch) / "dataset", run.trained("served").splits
        world.on_all(lambda: extend(run.dataset, learnt, log, folder) and None, patient=True)
        walk = Walk(Path(scratch), run.options, world)
        resume_walk(walk, run, Dataset(folder))
        ranker = Ranker(walk.scorer()).dialed(run.dial + popularity)
        return _as_before(nights.score_night(ranker, run.options.method.name, walk.baselines, ks, None))


def _as_before(night: ScoredPeriod) -> Results:
    return {"before": night.scores, "lift": night.lift[night.model]}
