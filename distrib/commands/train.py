"""`popshift train`."""

from distrib.commands.printing import say
from distrib.commands.train_options import train_help, train_options
from distrib.evaluation import results, selection
from distrib.runs.options import TrainOptions
from distrib.runs.run import Run
from distrib.training import train as training

parse, help_text = train_options, train_help


def train(options: TrainOptions) -> Run:
    run = training.train(options)
    say(results.describe(run.metrics, options.method.name, selection.K))
    say(f"The run is in {run.path}")
    return run
