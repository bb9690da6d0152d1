"""Which nights of real logs `update` holds, and what a bad night or wide weights cost the next period.

`held` walks each log night by night, with datasets and no model, and tries broken copies of some nights. `spoilt`,
`missed` and `weights` train the default method.

Example:
  python -m benchmarks.reliability.nights data=public/logs parts=[held]
"""

import contextlib
import io
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import distrib
from benchmarks import records
from benchmarks.future.cut import PAIR, Cut, K, read_log, without
from distrib import options
from distrib.data.dataset import Dataset
from distrib.data.preparation.extend import extend
from distrib.options import option
from distrib.runs.run import Run

_HOUR, _DAY = 3600, 86_400
# By log: the seconds in a night, how many nights, how many last ones are left out, and whether items are had again.
# A log's last day is cut short, and Globo's ends in a trail of a few users.
_WALKS = {
    "online-retail": (_DAY, 100, 1, True),
    "globo-news": (2 * _HOUR, 50, 12, False),
    "tmall-events": (_DAY, 50, 0, True),
    "grocery": (_DAY, 40, 1, True),
    "movietweetings": (_DAY, 50, 1, False),
    "yelp-2019": (_DAY, 20, 1, False),
    "amazon-toys": (_DAY, 50, 1, False),
    "amazon-beauty": (_DAY, 40, 1, False),
    # This one chose none of the judge's constants. Its busy days are its first year's.
    "ml-1m": (_DAY, 40, 800, False),
}
_BROKEN_NIGHTS, _FEWEST_ROWS_SCORED = 2, 2000


@dataclass(kw_only=True)
class NightsOptions:
    data: str = option("The folder of the public logs.")
    parts: list[str] = option("What to measure.", ["held", "spoilt", "missed", "weights"])
    logs: list[str] = option("Only these logs.", [])


def broken(night: pd.DataFrame, items: np.ndarray) -> dict[str, pd.DataFrame]:
    def remapped(ids: np.ndarray) -> pd.DataFrame:
        others = np.random.default_rng(0).permutation(ids)
        return night.assign(item_id=night.item_id.map(dict(zip(ids, others, strict=True))))

    return {
        "remapped": remapped(items),
        "remapped_among_own": remapped(night.item_id.unique()),
        "truncated": night.assign(item_id=night.item_id.str[:-1].replace("", "0")),
        "new_users": night.assign(user_id="99999" + night.user_id),
        "swapped": night.assign(user_id=night.item_id, item_id=night.user_id),
        "one_item": night.assign(item_id=night.item_id.mode()[0]),
        "first_quarter": night[: len(night) // 4],
        "first_half": night[: len(night) // 2],
        "middle_half_missing": pd.concat([night[: len(night) // 4], night[-len(night) // 4 :]]),
        "random_tenth": night.sample(frac=0.1, random_state=0),
    }


def nights_of(rows: pd.DataFrame, seconds: int, count: int, left_out: int) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    """The rows before, and the last nights that have any."""
    nights = [night for _, night in rows.groupby(rows.timestamp // seconds)][-count - left_out :][:count]
    return rows[rows.timestamp < nights[0].timestamp.min()], nights


def held(rows: pd.DataFrame, name: str, work: Path) -> dict[str, Any]:
    seconds, count, left_out, repeats = _WALKS[name]
    past, nights = nights_of(rows, seconds, count, left_out)
    dataset, ordinary, caught = distrib.prepare(past, work / "first", repeats=repeats), [], Counter[str]()

    def after(night: pd.DataFrame, out: str) -> Dataset:
        shutil.rmtree(work / out, ignore_errors=True)
        night.to_parquet(work / "night.parquet", index=False)
        return extend(dataset, dataset.splits, str(work / "night.parquet"), work / out, night="judged")

    for number, night in enumerate(nights):
        # The first of these is the first update after `train`.
        for fault, spoilt in (
            broken(night, rows.item_id.unique()).items() if number % (count // _BROKEN_NIGHTS + 1) == 0 else ()
        ):
            caught[fault] += bool(after(spoilt, "broken").manifest["update"]["held"])
        dataset = after(night, f"night{number % 2}")
        if words := dataset.manifest["update"]["held"]:
            ordinary.append(f"{pd.to_datetime(night.timestamp.min(), unit='s')}: {words}")
    return {"nights": count, "held": ordinary, "broken_nights": _BROKEN_NIGHTS, "caught": dict(caught)}


def spoilt(rows: pd.DataFrame, name: str, work: Path) -> dict[str, Any]:
    """The NDCG@20 of each ranking on the night after the fault, and on the third night after."""
    seconds, _, left_out, repeats = _WALKS[name]
    past, nights = nights_of(rows, seconds, 4, left_out + 4)
    is_missed = (past.timestamp.max() - past.timestamp).between(6 * _DAY, 7 * _DAY)
    past, missed = past[~is_missed], past[is_missed]

    def ahead(log: pd.DataFrame, share: float, days: float) -> pd.DataFrame:
        is_fast = pd.util.hash_pandas_object(log.user_id, index=False) % 1000 < 1000 * share
        return log.assign(timestamp=log.timestamp + int(days * _DAY) * is_fast)

    def trained(log: pd.DataFrame, out: str) -> Path:
        distrib.train(log, work / out, options={"repeats": repeats})
        return work / out

    def scores(run: Path, logs: list[pd.DataFrame], chain: str) -> dict[str, Any]:
        found = []
        for number, log in enumerate([*logs, *nights[1:]]):
            with contextlib.suppress(distrib.NightHeld):
                distrib.update(run, log, work / f"{chain}{number}")
            run = work / f"{chain}{number}"
            found.append({ranking: each.get("ndcg@20") for ranking, each in Run(run).metrics["before"].items()})
        return {"next": found[len(logs)], "third": found[-1]}

    first, tonight = trained(past, "first"), nights[0]
    chains = {
        "clean": [tonight],
        "fast_1%_3d": [ahead(tonight, 0.01, 3)],
        "fast_8%_12h": [ahead(tonight, 0.08, 0.5)],
        "backfill_alone": [tonight, missed],
        "backfill_beside": [pd.concat([missed, tonight])],
    }
    figures = {chain: scores(first, logs, chain) for chain, logs in chains.items()}
    for chain, share in (("train_clean", 0), ("train_fast_2%_3d", 0.02)):
        figures[chain] = scores(trained(ahead(pd.concat([past, tonight]), share, 3), chain), [], chain)
    return figures


def missed(rows: pd.DataFrame, name: str, work: Path) -> dict[str, Any]:
    """NDCG@20 on the next period after the true night, after none, and after broken ones, whether held or not."""
    seconds, _, left_out, repeats = _WALKS[name]
    past, (tonight, *later) = nights_of(rows, seconds, 20, left_out)
    following = pd.concat(later[: np.cumsum([*map(len, later)]).searchsorted(_FEWEST_ROWS_SCORED) + 1])
    wanted = following.loc[following.user_id.isin(past.user_id), PAIR].drop_duplicates()
    period = Cut(past, wanted if repeats else without(wanted, pd.concat([past, tonight])))
    distrib.train(past, first := work / "first", options={"repeats": repeats})

    def score(run: Path) -> float:
        return float(period.ndcg(distrib.load(run).recommend_many(list(period.users), K).to_pandas()).mean())

    figures: dict[str, Any] = {"users": len(period.users), "no_night": {"ndcg@20": score(first)}}
    nights = {"true_night": tonight} | broken(tonight, rows.item_id.unique())
    for kind in ("true_night", "remapped", "truncated", "first_half"):
        with contextlib.suppress(distrib.NightHeld):
            distrib.update(first, nights[kind], work / kind)
        figures[kind] = {"ndcg@20": score(work / kind), "held": Run(work / kind).metrics["update"]["held"]}
    return figures


def weights(folder: Path, name: str, work: Path) -> dict[str, Any]:
    """Test NDCG@20, and the largest share of the top tens that an item with one buyer enters."""
    is_shop = name == "online-retail"
    rows = pd.read_parquet(folder / f"{name}.parquet").dropna() if is_shop else read_log(folder, name)
    amounts = {"none": None, "log_normal_4": np.exp(4 * np.random.default_rng(0).normal(size=len(rows)))}
    if is_shop:
        amounts = {"none": None, "quantity": rows.quantity, "money": rows.quantity * rows.price}
    buyers, figures = rows.groupby("item_id").user_id.nunique().rename(index=str), {}
    ways: dict[str, dict[str, Any]] = {
        kind: {} if amount is None else {"columns.weight": "amount"} for kind, amount in amounts.items()
    }
    if name == "tmall-events":
        rows = pd.read_parquet(folder / f"{name}.parquet").astype(dict.fromkeys(PAIR, str))
        ways["events"] = {"weights": {"click": 1, "favourite": 2, "cart": 3, "buy": 5}}
    for repeats in sorted({False, _WALKS[name][3]}):
        for kind, way in ways.items():
            log = rows.assign(amount=amounts.get(kind))
            model = distrib.train(log, work / f"{kind}{repeats}", options={"repeats": repeats} | way)
            lists = model.recommend_many(list(rows.user_id.unique()[:5000]), 10).to_pandas()
            lone = lists.item_id[lists.item_id.astype(str).map(buyers) == 1].value_counts()
            figures[kind + ", repeats" * repeats] = {
                "ndcg@20": Run(model.path).metrics["test"]["ndcg@20"],
                "lone_item_share": float(lone.max() if len(lone) else 0) / lists.user_id.nunique(),
            }
    return figures


def main(given: NightsOptions) -> None:
    folder = Path(given.data)
    parts: dict[str, tuple[Callable[[str, Path], Any], list[str]]] = {
        "held": (lambda name, work: held(read_log(folder, name), name, work), [*_WALKS]),
        "spoilt": (lambda name, work: spoilt(read_log(folder, name), name, work), ["globo-news", "online-retail"]),
        "missed": (
            lambda name, work: missed(read_log(folder, name), name, work),
            ["globo-news", "online-retail", "tmall-events", "amazon-toys"],
        ),
        "weights": (
            lambda name, work: weights(folder, name, work),
            ["online-retail", "movietweetings", "tmall-events"],
        ),
    }
    for part in given.parts:
        measure, names = parts[part]
        for name in (name for name in names if name in (given.logs or names)):
            with tempfile.TemporaryDirectory() as work, contextlib.redirect_stdout(io.StringIO()):
                found = measure(name, Path(work))
            print(part, name, found, flush=True)
            figures = records.load("nights")
            records.save("nights", figures | {part: figures.get(part, {}) | {name: found}})


if __name__ == "__main__":
    main(options.build(NightsOptions, options.split_arguments(sys.argv[1:])))
