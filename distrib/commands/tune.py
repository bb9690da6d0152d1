"""`popshift tune`: trials until the budget is spent, then the best `popshift train` command."""

import inspect
from collections import Counter
from collections.abc import Mapping
from typing import Any

from distrib import options
from distrib.commands.printing import say
from distrib.commands.train_options import config_of, train_options
from distrib.tuning import tune as tuning
from distrib.tuning.options import Budget, TuneOptions
from distrib.tuning.space import search_space

_SEARCH = "search."


def parse(given: Mapping[str, Any]) -> TuneOptions:
    budget, given = options.build_own(Budget, given)
    added = {key.removeprefix(_SEARCH): value for key, value in given.items() if key.startswith(_SEARCH)}
    rest = {key: value for key, value in given.items() if not key.startswith(_SEARCH)}
    train = train_options(rest)
    return TuneOptions(budget=budget, train=train, space=search_space(train, config_of(train), rest, added), given=rest)


def help_text(given: Mapping[str, Any]) -> str:
    tune = parse(given)
    ranges = [f"  {_SEARCH}{key}={options.spell(entry)}" for key, entry in tune.space.items()]
    return "\n".join(
        [
            f"{inspect.getdoc(TuneOptions)}\n\nOptions:\n{options.describe(Budget)}\n",
            f"The search space of method={tune.train.method.name}:",
            *(ranges or ["  (empty)"]),
        ]
    )


def tune(options: TuneOptions) -> None:
    folder, trials, best = tuning.tune(options)
    states = ", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in trials).items())
    defaults = "diverged" if trials[0].score is None else f"scored {trials[0].score:.4f}"
    say(
        f"{len(trials)} of {options.budget.trials} trials: {states}. The best is trial {best.trial}, with a "
        f"validation score of {best.score:.4f}; the defaults {defaults}.\n"
        f"This command, also in {folder / 'best.json'}, trains it and scores it on the test split:\n{best.command}"
    )
