"""One trial of a search.

A trial is a function of the seed and the finished trials before it: Optuna's study is rebuilt from them in memory each
time. So a list of finished trials is a search's whole state, and a trial that was cut off comes back with its values.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from distrib import files
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.data.prepare_options import SplitOptions
from distrib.errors import Diverged, UserError
from distrib.evaluation.selection import FEWEST_USERS, Validation
from distrib.files import Location
from distrib.jobs import settings
from distrib.jobs.train import fit_only
from distrib.parallel.world import World
from distrib.runs.options import TrainOptions
from distrib.tuning.space import Space, distribution_of, holds, shortened

RANDOM_TRIALS = 5
TRIALS_BEFORE_PRUNING = 3
# Pruning sooner would favour high rates. Under a short limit it begins after a third of the epochs.
EPOCHS_BEFORE_PRUNING = 10


@dataclass
class Trial:
    number: int
    values: dict[str, Any]
    state: Literal["complete", "pruned", "diverged"]
    score: float | None  # on the validation split; only a complete trial has one
    curve: list[list[Any]]  # [epoch, score]


class _Pruned(Exception):
    pass


def best_of(trials: Sequence[Trial]) -> Trial | None:
    """The earliest of equals, so that the defaults stay unless something beats them."""
    return max((trial for trial in trials if trial.state == "complete"), key=lambda t: t.score or 0.0, default=None)


def check_tunable(options: TrainOptions, dataset: Dataset) -> None:
    history = History(dataset, ["train"])
    settings.derive(options, history)
    if "valid" not in dataset.splits:
        raise UserError("tuning needs a validation split, and this dataset has none; prepare it with another split=")
    validation = Validation(history, options.select)
    if not validation.is_informative:
        raise UserError(
            f"only {len(validation.warm_users):,} validation users have a training row, and tuning on fewer than "
            f"{FEWEST_USERS} would fit noise; hold more out, as with ratios=[6,2,2], or train with the defaults"
        )


class Search:
    """All ranks call `next_trial` together; the first one decides."""

    def __init__(
        self, options: TrainOptions, space: Space, dataset: Location, scratch: Location, prune: bool = True
    ) -> None:
        self._options = dataclasses.replace(options, data=str(dataset), prepare=SplitOptions(), overwrite=False)
        self._distributions = {key: distribution_of(options, key, entry) for key, entry in space.items()}
        self._scratch, self._prune = scratch, prune

    def next_trial(self, earlier: Sequence[Trial], world: World) -> Trial:
        """Its run stays in the scratch folder, and resumes from there, until `clear`."""
        number, folder = len(earlier), self._scratch / str(len(earlier))
        # The scores of epochs before an interruption, which a resumed run does not show again.
        curve_file = folder / "curve.json"
        curve: list[list[Any]] = world.on_first(lambda: files.read_json(curve_file) if curve_file.exists() else [])
        values = world.on_first(lambda: self.propose(earlier))
        options = TrainOptions.from_flat(self._options.flat() | values | {"out": str(folder / "run")})
        study = self._study(earlier) if world.is_first else None

        def keep_and_judge() -> bool:
            assert study is not None
            files.write_json(curve_file, curve)
            return self._prune and study.pruner.prune(study, _frozen(TrialState.RUNNING, curve))

        def on_epoch(point: dict[str, Any]) -> None:
            if "valid" in point:
                curve[:] = [*(old for old in curve if old[0] < point["epoch"]), [point["epoch"], point["valid"]]]
                if world.on_first(keep_and_judge):
                    raise _Pruned

        try:
            validated = fit_only(options, world, on_epoch).validated
        except _Pruned:
            return Trial(number, values, "pruned", None, curve)
        except Diverged:
            return Trial(number, values, "diverged", None, curve)
        if validated is None:
            raise UserError(f"method={options.method.name} is not scored before its warm-up ends; allow more epochs")
        return Trial(number, values, "complete", validated.score, curve)

    def propose(self, earlier: Sequence[Trial]) -> dict[str, Any]:
        if not earlier:
            defaults = self._options.flat()
            return {key: defaults[key] for key in self._distributions if defaults[key] is not None}
        asked = self._study(earlier).ask(self._distributions).params
        return {key: shortened(distribution, asked[key]) for key, distribution in self._distributions.items()}

    def clear(self) -> None:
        """The scratch folder itself stays, since other nodes may remember its name."""
        for trial in files.children(self._scratch):
            files.remove(trial)

    def _study(self, earlier: Sequence[Trial]) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = int(np.random.SeedSequence([self._options.seed, len(earlier)]).generate_state(1)[0])
        spared_epochs = min(EPOCHS_BEFORE_PRUNING, settings.epoch_limit(self._options, validated=True) // 3)
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS),
            pruner=optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, spared_epochs, n_min_trials=2),
        )
        for trial in earlier:
            # A default may lie outside its range. A diverged trial counts as the worst, so that its region is avoided.
            inside = {key: each for key, each in self._distributions.items() if holds(each, trial.values.get(key))}
            study.add_trial(
                _frozen(
                    TrialState.COMPLETE if trial.state == "complete" else TrialState.PRUNED,
                    [] if trial.state == "diverged" else trial.curve,
                    value=trial.score,
                    params={key: trial.values.get(key) for key in inside},
                    distributions=inside,
                )
            )
        return study


def _frozen(state: TrialState, curve: list[list[Any]], **fields: Any) -> FrozenTrial:
    return optuna.trial.create_trial(state=state, intermediate_values=dict(map(tuple, curve)), **fields)  # type: ignore[arg-type]
