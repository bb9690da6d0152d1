"""What the commands that write lists have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

from distrib import files
from distrib.commands.printing import say
from distrib.parallel.world import join
from distrib.runs.run import Run
from distrib.serving.options import ListOptions
from distrib.serving.output import Target
from distrib.serving.served import Served


@contextmanager
def serving(options: ListOptions, *inputs: str | None) -> Iterator[tuple[Served, Target]]:
    with join(options.device, kernels=options.kernels) as world:
        run = Run.finished(files.location_of(options.run))
        out = Target(options.out, options.overwrite, world, options.spreadsheet)
        world.on_first(lambda: out.check(run.options.data, *inputs))
        yield Served(run, world), out
    if out.formulas:
        say(f"{out.formulas:,} ids got a ' so that they are not formulas; spreadsheet=false or Parquet leaves them.")
