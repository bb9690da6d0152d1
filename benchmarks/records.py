"""Raw records of the figures in the manual, each with its command and hardware."""

import datetime
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from distrib import files

FOLDER = Path(__file__).parent / "results"


def save(name: str, figures: Any) -> None:
    """Replaces benchmarks/results/NAME.json."""
    # Folders differ from machine to machine, and say nothing of the result.
    arguments = [re.sub(r"(^|=)[/.~]\S*/", r"\1", argument) for argument in sys.orig_argv[1:]]
    record = {"command": " ".join(["python", *arguments]), "date": datetime.date.today().isoformat()}
    files.write_json(FOLDER / f"{name}.json", record | {"machine": _machine(), "figures": figures})


def load(name: str) -> dict[str, Any]:
    """The figures so far, for a benchmark that runs in parts."""
    path = FOLDER / f"{name}.json"
    return files.read_json(path)["figures"] if path.exists() else {}


def _machine() -> dict[str, Any]:
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    model = re.search(r"model name\s*: (.*)", described)
    return {
        "processor": model[1] if model else platform.processor(),
        "vnni": "vnni" in described,
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "versions": {package: version(package) for package in ("torch", "numba", "duckdb")},
    }
