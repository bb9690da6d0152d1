"""popshift's own commands on a cut, quietly and in this process."""

import argparse
import contextlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from benchmarks.future.cut import Cut, K
from distrib import cli


def arguments_of(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, list[str]]:
    """The benchmark's own, and each OPTION=VALUE, which is for `popshift train`."""
    options = [word for word in sys.argv[1:] if "=" in word and not word.startswith("-")]
    return parser.parse_args([word for word in sys.argv[1:] if word not in options]), options


def command(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        cli.dispatch([*map(str, words), "overwrite=true"])


def fit(past: pd.DataFrame, arguments: Sequence[str], work: Path) -> Path:
    past.to_parquet(work / "past.parquet", index=False)
    command("train", f"data={work / 'past.parquet'}", f"out={work / 'run'}", *arguments)
    return work / "run"


def lists_of(run: Path, period: Cut, k: int, *arguments: str) -> pd.DataFrame:
    users, history, out = (run.with_name(name) for name in ("users.txt", "history.parquet", "lists.parquet"))
    if period.history is None:
        users.write_text("\n".join(period.users) + "\n")
    else:
        period.history.to_parquet(history, index=False)
    whom = f"users={users}" if period.history is None else f"history={history}"
    command("recommend", f"run={run}", whom, f"k={k}", f"out={out}", *arguments)
    return pd.read_parquet(out)


def ndcg(run: Path, period: Cut, *arguments: str) -> float:
    return float(period.ndcg(lists_of(run, period, K, *arguments)).mean())
