"""Trials until the budget is spent."""

import gc
import math
import time
from typing import NamedTuple

from distrib import files
from distrib.console import logger
from distrib.errors import UserError
from distrib.files import Location
from distrib.options import spell
from distrib.parallel.world import join
from distrib.runs.claim import claimed
from distrib.training import preemption
from distrib.tuning import study
from distrib.tuning.options import TuneOptions
from distrib.tuning.search import Search, Trial


class Tuned(NamedTuple):
    folder: Location
    trials: list[Trial]
    best: study.Best


def tune(options: TuneOptions) -> Tuned:
    options.check_space()
    train, budget = options.train, options.budget
    with (
        join(train.device, train.train.timeout, train.kernels) as world,
        preemption.stopping_at_once(),
        claimed(study.StudyJob(options), world) as (out, folder, _),
    ):
        trials = world.on_first(lambda: study.read_trials(folder))
        search = Search(train, options.space, folder / "dataset", folder / "running", budget.prune)
        logger.info(
            f"Tuning {', '.join(options.space)} of {train.method.name} on {train.backbone.name}, "
            f"in {out}: {len(trials)} of {budget.trials} trials are done."
        )
        deadline = time.monotonic() + (budget.seconds or math.inf)
        best = world.on_first(lambda: study.write_trials(folder, trials, options))
        while len(trials) < budget.trials:
            trials.append(search.next_trial(trials, world))
            logger.info(_describe(trials[-1]))
            best = world.on_first(lambda: study.write_trials(folder, trials, options))
            world.on_first(search.clear)
            # This trial's tables must go before the next one's are made.
            gc.collect()
            if world.on_first(lambda: time.monotonic() > deadline):
                break
        world.on_first(lambda: files.remove(folder / "running"))
        if best is None:
            raise UserError(f"all {len(trials)} trials diverged; lower the range with search.method.rate=")
    return Tuned(out, trials, best)


def _describe(trial: Trial) -> str:
    outcome = trial.state if trial.score is None else f"{trial.score:.4f}"
    values = " ".join(f"{key}={spell(value)}" for key, value in trial.values.items())
    return f"Trial {trial.number}: {outcome} after {trial.curve[-1][0] if trial.curve else 0} epochs, {values}"
