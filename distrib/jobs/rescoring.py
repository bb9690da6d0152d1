"""A finished run's scores, computed again for all users: on what it held out, or on a further log."""

import dataclasses
import itertools
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from distrib.data.dataset import SIDES, Dataset
from distrib.data.ids import codes_of
from distrib.errors import UserError
from distrib.evaluation import results
from distrib.evaluation.periods import ScoredPeriod
from distrib.evaluation.results import Results
from distrib.jobs import nights
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.ranking.reranker import Reranker
from distrib.ranking.rules import Caps, Rules, candidates_of
from distrib.ranking.scorer import Scorer
from distrib.resources import spill_folder
from distrib.runs.run import Run, open_scorer


def score_held_out(run: Run, popularity: float, rules: Rules, ks: Sequence[int], world: World) -> Results:
    """Each split is scored by the latest of the run's models that has not learnt it."""
    dial, held_out = run.dial + popularity, run.dataset.splits[1:]
    if not held_out:
        raise UserError(f"{run.path} holds no rows out, so there is nothing to score; give later rows as data=")
    if run.manifest.updated_from:
        ranker = _ruled(rules, run.scorer("before", world), None, dial)
        return _as_before(nights.score_night(ranker, run.options.method.name, run.baselines, ks, None))
    scores: Results = {}
    for role, splits in itertools.groupby(held_out, run.role_for):
        scores = results.merged(
            scores,
            results.score_model(
                run.scorer(role, world), dial, run.baselines, [*splits], ks, None, partial(_ruled, rules)
            ),
        )
    return scores


def score_further_log(run: Run, log: str, popularity: float, rules: Rules, ks: Sequence[int], world: World) -> Results:
    """What an update with that log would record as `before`. Each rank reads the log into a folder of its own."""
    # DuckDB and the training code are loaded only here.
    from distrib.data.preparation.extend import extend
    from distrib.jobs.update import resume_walk
    from distrib.jobs.walk import Walk

    with tempfile.TemporaryDirectory(prefix="popshift-", dir=spill_folder()) as scratch:
        folder, learnt = Path(scratch) / "dataset", run.trained("served").splits
        world.on_all(lambda: extend(run.dataset, learnt, log, folder) and None, patient=True)
        # Older weights are rewritten into that folder too, and no other rank can see it.
        walk = Walk(Path(scratch), dataclasses.replace(run.options, parallel="ddp"), world.alone())
        resume_walk(walk, run, Dataset(folder))
        scorer = open_scorer(walk.model, walk.trained, world, walk.chosen.half_life)
        ranker = _ruled(rules, scorer, None, run.dial + popularity)
        return _as_before(nights.score_night(ranker, run.options.method.name, walk.baselines, ks, None))


def _ruled(rules: Rules, scorer: Scorer, mode: str | None, dial: float) -> Ranker | Reranker:
    dataset = scorer.history.dataset
    ranker = Ranker(scorer, mode, whole=rules.need_reranking).dialed(dial).boosted(rules.boost)
    if not rules.need_reranking:
        return ranker
    if rules.only == "again" and not dataset.repeats and dataset.indexes["train"].seen is None:
        raise UserError("only=again can have no hit, as this run's log was prepared without repeats=true")
    candidates = None
    if file := rules.candidates:
        from distrib.evaluation.external_file import read_pairs

        pairs = scorer.world.on_first(lambda: read_pairs(file, dataset), patient=True)
        users, items = (codes_of(dataset.ids(side), pairs[f"{side}_id"]) for side in SIDES)
        candidates = candidates_of(users, items, dataset.num_users)
    return Reranker(ranker, rules, Caps.of(dataset, rules.at_most), scorer.history, candidates)


def _as_before(night: ScoredPeriod) -> Results:
    return {"before": night.scores, "lift": night.lift[night.model], "periods": [night.stored()]}
