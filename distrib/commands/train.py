"""`popshift train`."""

from distrib.commands.printing import say
from distrib.commands.score_tables import describe_splits
from distrib.commands.train_options import train_help, train_options
from distrib.evaluation.metrics import K
from distrib.jobs import train as training
from distrib.kernels.cpu import ahead
from distrib.models.registry import method_class
from distrib.runs.options import TrainOptions
from distrib.runs.run import Run

parse, help_text = train_options, train_help


def train(options: TrainOptions) -> Run:
    with ahead.compiling(method_class(options.method.name).slow_kernels):
        run = training.train(options)
    say(describe_splits(run.metrics, options.method.name, K))
    say(f"The run is in {run.path}")
    return run
