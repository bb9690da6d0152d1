"""Runs each peer in an environment of its own under .peers/."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from distrib.data.history import History

_HERE = Path(__file__).parent
_INSTALLS = {
    "implicit": [["implicit==0.7.3"]],
    "rectools": [["torch==2.13.0", "rectools[torch]==0.19.0", "rectools-lightfm==1.17.3", "pyarrow", "scikit-learn"]],
    # RecBole's own requirements pull in Ray and more, which training does not use.
    "recbole": [
        ["torch==2.13.0", "numpy<2", "scipy<1.13", "pandas<2.3", "scikit-learn<1.6", "pyyaml", "tqdm", "psutil"],
        ["numpy<2", "colorlog", "colorama", "tensorboard", "tabulate", "texttable", "thop"],
        ["--no-deps", "recbole==1.2.1"],
    ],
}


def python_of(peer: str) -> Path:
    """Installs the peer on first use."""
    folder = _HERE.parents[1] / ".peers" / peer
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in _INSTALLS[peer]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (folder / "installed").touch()
    return python


def run(peer: str, task: str, history: History, **settings: Any) -> Any:
    """The result of that function in `{peer}_tasks.py`, which gets the history's liked pairs as codes."""
    users, items = liked_pairs(history)
    return call(peer, f"{peer}_tasks", task, {"users": users, "items": items}, settings)


def call(peer: str, module: str, task: str, arrays: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Runs `benchmarks/peers/{module}.py` in the peer's environment, beside a pairs.npz that holds `arrays`."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder) / "pairs.npz", **arrays)
        command: list[Any] = [python_of(peer), _HERE / f"{module}.py", task, json.dumps(settings)]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if finished.returncode:
            raise RuntimeError(f"{peer} failed:\n{finished.stderr}")
        return json.loads((Path(folder) / "result.json").read_text())


def liked_pairs(history: History) -> tuple[np.ndarray, np.ndarray]:
    users, items = [], []
    for index in history.indexes:
        users.append(np.repeat(np.arange(history.dataset.num_users), np.diff(index.user_offsets))[index.liked])
        items.append(index.items[index.liked])
    return np.concatenate(users).astype(np.int32), np.concatenate(items)
