"""What a catalogue adds on the future test, and how well items with no past row are ranked among themselves.

Usage: python -m benchmarks.future.catalog LOGS_FOLDER [--parts ours peers] [--seeds 3] [--logs amazon-beauty]
    [--variants catalog] [OPTION=VALUE…]

The unsold items that are ranked are those that the log sells later. That alone says something of them, so a catalogue
whose entries are shuffled among its items is the control. The peers are tuned on the period before. Options go to
`popshift train`. Results are added to benchmarks/results/future_catalog.json.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import peers, records
from benchmarks.future.cut import Cut, K, cut
from benchmarks.future.running import arguments_of, fit, ndcg
from distrib.runs.run import Run

RECORD = "future_catalog"
LOGS = ("amazon-beauty", "online-retail", "grocery")
VARIANTS = ("none", "catalog", "shuffled")
_GRIDS: dict[str, dict[str, list[Any]]] = {
    "tfidf": {"memory": [3, 20, 1000]},
    "lightfm": {"with_ids": [True, False], "epochs": [5, 15, 30]},
}


def read_catalog(folder: Path, log: str) -> pd.DataFrame:
    return pd.read_parquet(folder / f"{log}.items.parquet").astype({"item_id": str})


def ever_sold(folder: Path, log: str) -> pd.DataFrame:
    """The catalogue, less the items that the log never has."""
    catalog, logged = read_catalog(folder, log), pd.read_parquet(folder / f"{log}.parquet", columns=["item_id"])
    return catalog[catalog.item_id.isin(logged.item_id.astype(str))]


def unsold(period: Cut, catalog: pd.DataFrame) -> tuple[Cut, pd.Series]:
    """The truth among the catalogue's items with no past row, and those items."""
    items = catalog.item_id[~catalog.item_id.isin(period.past.item_id)]
    return period._replace(truth=period.truth[period.truth.item_id.isin(items)]), items


def ours(folder: Path, log: str, seeds: int, variants: list[str], options: list[str]) -> dict[str, Any]:
    period, catalog, found = cut(folder, log), read_catalog(folder, log), {}
    among_unsold, items = unsold(period, ever_sold(folder, log))
    for variant in variants:
        runs = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as name:
                work, order = Path(name), np.random.default_rng(seed).permutation(catalog.item_id.to_numpy())
                (catalog.assign(item_id=order) if variant == "shuffled" else catalog).to_parquet(work / "items.parquet")
                given = [] if variant == "none" else [f"catalog={work / 'items.parquet'}"]
                run = fit(period.past, [*given, *options, f"seed={seed}"], work)
                runs.append(
                    {"ndcg": ndcg(run, period), "rows_per_second": Run(run).metrics["train"]["rows_per_second"]}
                )
                if given:
                    (work / "unsold.txt").write_text("\n".join(items) + "\n")
                    runs[-1]["unsold_ndcg"] = ndcg(run, among_unsold, f"items={work / 'unsold.txt'}")
        found[" ".join([log, variant, *options])] = pd.DataFrame(runs).to_dict("list")
    return found


def peer_scores(peer: str, period: Cut, catalog: pd.DataFrame, grid: list[dict[str, Any]]) -> list[float]:
    period, items = unsold(period, catalog)
    entries = catalog.set_index("item_id").reindex([*period.past.item_id.unique(), *items]).fillna("")
    users, user_ids = pd.factorize(period.past.user_id)
    arrays = {
        "users": users,
        "items": entries.index.get_indexer(period.past.item_id),
        "asked": user_ids.get_indexer(period.users),
        "texts": entries.astype(str).agg(" ".join, axis=1).to_numpy(str),
    }
    columns = {"user_id": np.repeat(period.users, K), "rank": np.tile(np.arange(K) + 1, len(period.users))}
    found = peers.call("rectools", "catalog_tasks", peer, arrays, {"grid": grid, "k": K})
    return [period.ndcg(pd.DataFrame(columns | {"item_id": entries.index[np.ravel(each)]})).mean() for each in found]


def tuned_peers(folder: Path, log: str) -> dict[str, Any]:
    catalog, found = ever_sold(folder, log), {}
    for peer, axes in _GRIDS.items():
        grid = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
        earlier = peer_scores(peer, cut(folder, log, earlier=1), catalog, grid)
        best = grid[int(np.argmax(earlier))]
        (score,) = peer_scores(peer, cut(folder, log), catalog, [best])
        found[f"{log} {peer}"] = {"unsold_ndcg": score, "settings": best, "earlier": earlier}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", default=["ours", "peers"], choices=["ours", "peers"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--logs", nargs="+", default=LOGS)
    parser.add_argument("--variants", nargs="+", default=VARIANTS, choices=VARIANTS)
    given, options = arguments_of(parser)
    for log, part in itertools.product(given.logs, given.parts):
        if part == "ours":
            found = ours(given.folder, log, given.seeds, given.variants, options)
        else:
            found = tuned_peers(given.folder, log)
        records.save(RECORD, records.load(RECORD) | found)
        print(*(f"{key}: {figures}" for key, figures in found.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
