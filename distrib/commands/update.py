"""`popshift update`."""

from distrib.commands.printing import say
from distrib.runs.run import Run
from distrib.training import update as updating
from distrib.training.update_options import UpdateOptions


def update(options: UpdateOptions) -> Run:
    run = updating.update(options)
    say(f"The run is in {run.path}")
    return run
