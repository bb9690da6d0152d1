"""The `popshift` command."""

import importlib
import os
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple, get_type_hints

from distrib import console, options
from distrib.errors import UserError


class Command(NamedTuple):
    """`function` takes one options dataclass, whose docstring is the command's help."""

    module: str
    function: str
    summary: str


COMMANDS = {
    "prepare": Command("distrib.data.prepare", "prepare", "Turn a log into a dataset"),
    "train": Command("distrib.training.train", "train", "Train a model, score it and refit it on the whole log"),
    "tune": Command("distrib.tuning.tune", "tune", "Search a method's options on the validation split"),
    "evaluate": Command("distrib.evaluation.evaluate", "evaluate", "Score a run on its held-out rows"),
    "recommend": Command("distrib.serving.recommend", "recommend", "Write each user's top items"),
    "export": Command("distrib.serving.export", "export", "Write the vectors and their scoring rule"),
    "update": Command("distrib.training.update", "update", "Continue a run on more log"),
    "plan": Command("distrib.training.plan", "plan", "Show what training would need on a cluster"),
    "report": Command("distrib.report.report", "report", "Compare runs in one HTML page that says which to ship"),
    "splits": Command("distrib.data.split_files", "write_splits", "Write a dataset's splits with the log's own ids"),
    "download": Command("distrib.data.download", "download", "Fetch one of the papers' data sets"),
    "synth": Command("distrib.data.synth", "synth", "Write a synthetic log with planted effects"),
}

# How long a later rank lets the first one report an error that they probably share.
FIRST_RANK_GRACE_SECONDS = 10


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (UserError, OSError) as error:
        where = ""
        if not console.is_first_rank():
            time.sleep(FIRST_RANK_GRACE_SECONDS)
            where = f" (rank {os.environ['RANK']})"
        sys.exit(f"popshift{where}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:<10} {command.summary}" for name, command in COMMANDS.items())
        console.say(f"Usage: popshift COMMAND [key=value ...]\n\n{listing}\n\nEach command has its own --help.")
        return
    name, *rest = arguments
    if name not in COMMANDS:
        raise UserError(f"unknown command {name!r}; the commands are {', '.join(COMMANDS)}")
    function = getattr(importlib.import_module(COMMANDS[name].module), COMMANDS[name].function)
    schema = get_type_hints(function)["options"]
    wants_help = not {"-h", "--help"}.isdisjoint(rest)
    given = options.split_arguments([argument for argument in rest if argument not in ("-h", "--help")])
    # Commands that take a method compose Hydra's groups first.
    composes = hasattr(schema, "compose")
    if wants_help:
        console.say(schema.help_text(given) if composes else options.help_text(schema))
    else:
        function(schema.compose(given) if composes else options.build(schema, given))
