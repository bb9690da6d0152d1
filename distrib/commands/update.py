"""`popshift update`."""

from distrib.commands.printing import say
from distrib.commands.score_tables import describe_before, describe_lift
from distrib.errors import LiftTooLow, NightHeld
from distrib.evaluation.metrics import K
from distrib.jobs import update as updating
from distrib.jobs.nights import is_clearly_below
from distrib.jobs.update_options import UpdateOptions
from distrib.runs.run import Run


def update(options: UpdateOptions) -> Run:
    run = updating.update(options)
    metrics = run.metrics
    # An update of format 1 scored nothing.
    lift = metrics.get("lift")
    held = metrics.get("update", {}).get("held")
    if lift and options.input and not held:
        say(describe_before(metrics["before"], K))
    if lift and lift["nights"]:
        nights = "night" if lift["nights"] == 1 else f"{lift['nights']} nights"
        say(f"Over the last {nights} with scores, the lift is {describe_lift(lift)}.")
    say(f"The run is in {run.path}")
    if held:
        is_partly = bool(metrics["update"]["new_rows"])
        outcome = "has learnt the other rows" if is_partly else "serves the model as it was"
        problem = f"{'part of ' * is_partly}this night was not learnt: {held}. {run.path} {outcome}"
        raise NightHeld(f"{problem}; if the rows are right, add accept=true")
    if lift and options.min_lift is not None and is_clearly_below(lift, options.min_lift):
        raise LiftTooLow(
            f"the lift is {describe_lift(lift)}, clearly below min_lift={options.min_lift:g}; {run.path} was written"
        )
    return run
