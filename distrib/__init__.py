"""Recommenders that hold up when item popularity shifts. See docs/api.md.

The names load on first use, so that importing the package, as every command does, costs nothing.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distrib.api import audience, backtest, evaluate, export, load, prepare, related, train, update
    from distrib.data.dataset import Dataset
    from distrib.errors import LiftTooLow, NightHeld, UserError
    from distrib.serving.recommender import Ranking, Recommender

__all__ = [
    "Dataset",
    "LiftTooLow",
    "NightHeld",
    "Ranking",
    "Recommender",
    "UserError",
    "audience",
    "backtest",
    "evaluate",
    "export",
    "load",
    "prepare",
    "related",
    "train",
    "update",
]

# PyTorch's threads spin for about 10 ms when they wait, which makes a step 20 times slower if a core is busy with
# something else. OpenMP reads this when PyTorch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "4000")

_CLASS_HOMES = {
    "Dataset": "distrib.data.dataset",
    "LiftTooLow": "distrib.errors",
    "NightHeld": "distrib.errors",
    "UserError": "distrib.errors",
    "Ranking": "distrib.serving.recommender",
    "Recommender": "distrib.serving.recommender",
}

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'distrib' has no attribute {name!r}")
        return getattr(importlib.import_module(_CLASS_HOMES.get(name, "distrib.api")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
