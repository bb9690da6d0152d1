"""How far one added row, or one added user, moves everybody else's lists on a real log.

Each case is added to the log's past, for `train`, or to its last day, for `update`. The lists are compared with the
clean log's, and scored on the future.

Example:
  python -m benchmarks.reliability.one_user data=public/logs work=/tmp/one-user methods=[popular,robust]
"""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import records
from benchmarks.future import cut as future_cut
from distrib import cli, console, files, options
from distrib.options import option

_USER, _DAY = "stranger", 86_400
_LAST_DAY_SHARE = 0.01


@dataclass(kw_only=True)
class OneUserOptions:
    data: str = option("The folder of the public logs.")
    work: str = option("A folder for the runs.")
    logs: list[str] = option("The logs.", ["movietweetings", "online-retail"])
    methods: list[str] = option("The methods.", ["popular", "robust"])
    commands: list[str] = option(
        "Through which commands; alone is an update with no other row.", ["train", "update", "alone"]
    )
    cases: list[str] = option("The cases; by default all.", [])
    train: list[str] = option("More options for train, such as [train.epochs=3].", [])


def cases(past: pd.DataFrame, start: int) -> dict[str, pd.DataFrame]:
    """Rows of one user, dated from `start` on unless their time is the point."""
    random, end = np.random.default_rng(0), int(past.timestamp.max())
    items = past.item_id.value_counts().index.to_numpy()
    obscure = items[len(items) // 3]

    def rows(item: str | np.ndarray, time: int | np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({"user_id": _USER, "item_id": item, "timestamp": np.atleast_1d(time)})

    def times(count: int) -> np.ndarray:
        return random.integers(start, end, count)

    return {
        "2100": rows(obscure, 4_102_444_800),
        "year_ahead": rows(obscure, end + 365 * _DAY),
        "week_ahead": rows(obscure, end + 7 * _DAY),
        "time_0": rows(obscure, 0),
        "5000_of_one": rows(obscure, times(5000)),
        "400_of_one": rows(obscure, end - np.arange(400)),
        "crawler": rows(random.choice(items, 30_000), times(30_000)),
        "bot_1000": rows(random.choice(items, 1000, replace=False), times(1000)),
        "one_row": rows(obscure, times(1)),
        "new_item": rows("1 new item", times(1)),
        "ordinary_user": rows(random.choice(items[:500], 30, replace=False), times(30)),
        "bot_500": rows(random.choice(items, 500, replace=False), times(500)),
    }


def moved(cut: future_cut.Cut, clean: pd.DataFrame, lists: pd.DataFrame) -> dict[str, float]:
    """`entered` is the largest share of the lists that any one item has come into."""
    both = lists.merge(clean[future_cut.PAIR], how="left", indicator=True)
    arrivals = both[both._merge == "left_only"].item_id.value_counts()
    return {
        "ndcg": float(cut.ndcg(lists).mean() / cut.ndcg(clean).mean() - 1),
        "kept": 1 - int(arrivals.sum()) / len(lists),
        "entered": int(arrivals.max()) / len(cut.users) if len(arrivals) else 0.0,
    }


def measure(given: OneUserOptions, name: str, method: str, command: str) -> dict[str, dict[str, float]]:
    cut, folder = future_cut.cut(files.path_of(given.data), name, "repeats"), files.path_of(given.work) / name / method
    folder.mkdir(parents=True, exist_ok=True)
    # Text ids, so that a stranger's id changes no column's type.
    start = int(cut.past.timestamp.quantile(1 - _LAST_DAY_SHARE if command != "train" else 0))
    rows = cut.past[cut.past.timestamp >= start]

    def run(verb: str, log: pd.DataFrame, out: str) -> Path:
        log.assign(user_id="u" + log.user_id, item_id="i" + log.item_id).to_parquet(folder / "log.parquet")
        arguments = [f"data={folder / 'log.parquet'}", f"method={method}", "prepare.repeats=true", *given.train]
        if verb == "update":
            arguments = [f"run={folder / 'parent'}", f"input={folder / 'log.parquet'}", "accept=true"]
        cli.dispatch([verb, *arguments, f"out={folder / out}", "device=cpu", "overwrite=true"])
        return folder / out

    def lists_with(*added: pd.DataFrame) -> pd.DataFrame:
        out = folder / "lists.parquet"
        verb = "train" if command == "train" else "update"
        trained = run(verb, pd.concat([rows[:0] if command == "alone" else rows, *added]), verb)
        cli.dispatch(["recommend", f"run={trained}", f"users={users}", f"out={out}", "device=cpu", "overwrite=true"])
        lists = pd.read_parquet(out)
        return lists.assign(user_id=lists.user_id.str[1:], item_id=lists.item_id.str[1:])

    users = folder / "users.txt"
    users.write_text("\n".join("u" + user for user in cut.users))
    if command != "train":
        run("train", cut.past if command == "alone" else cut.past[cut.past.timestamp < start], "parent")
    clean, added = lists_with(), cases(cut.past, start)
    return {case: moved(cut, clean, lists_with(added[case])) for case in given.cases or added}


def main(arguments: list[str]) -> None:
    given, lines = options.build(OneUserOptions, options.split_arguments(arguments)), []
    for key in itertools.product(given.logs, given.methods, given.commands):
        found, figures = measure(given, *key), records.load("one_user")
        figures.setdefault(" ".join(key), {}).update(found)
        records.save("one_user", figures)
        lines += [
            [" ".join([*key, case]), f"{each['ndcg']:+.1%}", f"{each['kept']:.1%}", f"{each['entered']:.1%}"]
            for case, each in found.items()
        ]
    print(console.table(["", "NDCG@20", "Lists kept", "Most entered"], lines))


if __name__ == "__main__":
    main(sys.argv[1:])
