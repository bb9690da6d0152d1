"""The `popshift` command."""

import atexit
import gc
import importlib
import os
import sys
import time
from collections.abc import Sequence
from types import ModuleType
from typing import get_type_hints

from distrib import console, options
from distrib.commands.importing import spare_pandas, without_collecting
from distrib.commands.printing import printing_events, say
from distrib.errors import LiftTooLow, UserError
from distrib.shortage import naming_shortages

# distrib/commands/NAME.py has the function NAME, which takes one options dataclass whose docstring is its help.
COMMANDS = {
    "prepare": "Turn a log into a dataset",
    "train": "Train a model, score it, and learn the whole log",
    "backtest": "Score methods and baselines on a log's last periods",
    "tune": "Search a method's options on the validation split",
    "evaluate": "Score a run on rows that it has not seen",
    "recommend": "Write each user's top items",
    "related": "Write each item's similar items, or those bought with it",
    "audience": "Write the users who are most likely to want an item",
    "export": "Write the vectors and their scoring rule, or an ONNX graph",
    "update": "Score a run on more log, and continue it",
    "plan": "Show what training would need on a cluster",
    "report": "Compare runs in one HTML page that says which to ship",
    "splits": "Write a dataset's splits with the log's own ids",
    "download": "Fetch one of the papers' data sets",
    "synth": "Write a synthetic log with planted effects",
}

_HELP = {"-h", "--help"}
# How long a later rank lets the first one report an error that they probably share.
FIRST_RANK_GRACE_SECONDS = 10


def main(arguments: Sequence[str] | None = None) -> None:
    # Otherwise leaving walks all of PyTorch's objects, several times.
    atexit.register(gc.freeze)
    try:
        dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except LiftTooLow as error:
        if console.is_first_rank():
            print(f"popshift: {error}", file=sys.stderr)
        sys.exit(3)
    except (UserError, OSError) as error:
        where = ""
        if not console.is_first_rank():
            time.sleep(FIRST_RANK_GRACE_SECONDS)
            where = f" (rank {os.environ['RANK']})"
        sys.exit(f"popshift{where}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


@naming_shortages()
def dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in _HELP:
        listing = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
        say(f"Usage: popshift COMMAND [key=value ...]\n\n{listing}\n\nEach command has its own --help.")
        return
    name, *rest = arguments
    if name not in COMMANDS:
        raise UserError(f"unknown command {name!r}; the commands are {', '.join(COMMANDS)}")
    command = _imported(f"distrib.commands.{name}")
    function = getattr(command, name)
    schema = get_type_hints(function)["options"]
    given = options.split_arguments([argument for argument in rest if argument not in _HELP])
    # A command that takes a method has options that depend on it, and parses them itself.
    parses = hasattr(command, "parse")
    if not _HELP.isdisjoint(rest):
        say(command.help_text(given) if parses else options.help_text(schema))
        return
    with printing_events():
        function(command.parse(given) if parses else options.build(schema, given))


def _imported(module: str) -> ModuleType:
    if module not in sys.modules:
        with without_collecting():
            spare_pandas()
            importlib.import_module(module)
            gc.freeze()
    return sys.modules[module]
