"""`popshift tune`: trials until the budget is spent, then the best `popshift train` command."""

import dataclasses
import gc
import inspect
import math
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from distrib import files, options
from distrib.commands.printing import say
from distrib.commands.train_options import config_of, train_options
from distrib.errors import UserError
from distrib.parallel.world import join
from distrib.tuning import study
from distrib.tuning.options import Budget, TuneOptions, spell
from distrib.tuning.search import Search, Trial, best_of
from distrib.tuning.space import search_space

_SEARCH = "search."


def parse(given: Mapping[str, Any]) -> TuneOptions:
    names = {field.name for field in dataclasses.fields(Budget)}
    budget = options.build(Budget, {key: value for key, value in given.items() if key in names})
    added = {key.removeprefix(_SEARCH): value for key, value in given.items() if key.startswith(_SEARCH)}
    rest = {key: value for key, value in given.items() if key not in names and not key.startswith(_SEARCH)}
    train = train_options(rest)
    return TuneOptions(budget=budget, train=train, space=search_space(train, config_of(train), rest, added), given=rest)


def help_text(given: Mapping[str, Any]) -> str:
    tune = parse(given)
    ranges = [f"  {_SEARCH}{key}={spell(entry)}" for key, entry in tune.space.items()]
    return "\n".join(
        [
            f"{inspect.getdoc(TuneOptions)}\n\nOptions:\n{options.describe(Budget)}\n",
            f"The search space of method={tune.train.method.name}:",
            *(ranges or ["  (empty)"]),
        ]
    )


def tune(options: TuneOptions) -> dict[str, Any]:
    """Returns what best.json holds."""
    options.check_space()
    train, budget = options.train, options.budget
    with (
        join(train.device, train.train.timeout) as world,
        ExitStack() as held,
    ):
        folder = world.on_first(lambda: study.claim_study(options, held), patient=True)
        trials = world.on_first(lambda: study.read_trials(folder))
        search = Search(train, options.space, folder / "dataset", folder / "running", budget.prune)
        say(
            f"Tuning {', '.join(options.space)} of {train.method.name} on {train.backbone.name} "
            f"with parallel={train.parallel}, in {folder}: {len(trials)} of {budget.trials} trials are done."
        )
        deadline = time.monotonic() + (budget.seconds or math.inf)

        def keep() -> bool:
            """Whether there is time for another trial."""
            study.write_trials(folder, trials)
            _store_best(options, trials, folder)
            search.clear()
            return time.monotonic() < deadline

        while len(trials) < budget.trials:
            trials.append(search.next_trial(trials, world))
            say(_describe(trials[-1]))
            if not world.on_first(keep):
                break
            # This trial's tables must go before the next one's are made.
            gc.collect()
        best = world.on_first(lambda: _store_best(options, trials, folder))
    if best is None:
        raise UserError(f"all {len(trials)} trials diverged; lower the range of method.rate with search.method.rate=")
    states = ", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in trials).items())
    defaults = "diverged" if trials[0].score is None else f"scored {trials[0].score:.4f}"
    say(
        f"{len(trials)} of {budget.trials} trials: {states}. The best is trial {best['trial']}, with a validation "
        f"score of {best['score']:.4f}; the defaults {defaults}.\n"
        f"This command, also in {folder / 'best.json'}, trains it and scores it on the test split:\n{best['command']}"
    )
    return best


def _store_best(options: TuneOptions, trials: list[Trial], folder: Path) -> dict[str, Any] | None:
    if (best := best_of(trials)) is None:
        return None
    command = options.train_command(best.values)
    content = {"trial": best.number, "score": best.score, "values": best.values, "command": command}
    files.write_json(folder / "best.json", content)
    return content


def _describe(trial: Trial) -> str:
    outcome = trial.state if trial.score is None else f"{trial.score:.4f}"
    values = " ".join(f"{key}={spell(value)}" for key, value in trial.values.items())
    return f"Trial {trial.number}: {outcome} after {trial.curve[-1][0] if trial.curve else 0} epochs, {values}"
