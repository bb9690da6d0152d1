"""What a catalogue adds on the future test, and how well items with no past row are ranked among themselves.

Usage: python -m benchmarks.future.catalog LOGS_FOLDER [--parts ours peers] [--seeds 3] [--logs amazon-beauty]

Every unsold item in these catalogues is sold later, so a catalogue whose entries are shuffled among its items is the
control. The peers are tuned on the period before. Results are added to benchmarks/results/future_catalog.json.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import peers, records
from benchmarks.future.__main__ import fit, ndcg
from benchmarks.future.cut import Cut, K, cut
from distrib.runs.run import Run

RECORD = "future_catalog"
LOGS = ("amazon-beauty", "online-retail")
_GRIDS: dict[str, dict[str, list[Any]]] = {
    "tfidf": {"memory": [3, 20, 1000]},
    "lightfm": {"with_ids": [True, False], "epochs": [5, 15, 30]},
}


def read_catalog(folder: Path, log: str) -> pd.DataFrame:
    return pd.read_parquet(folder / f"{log}.items.parquet").astype({"item_id": str})


def unsold(period: Cut, catalog: pd.DataFrame) -> tuple[Cut, pd.Series]:
    """The truth among the catalogue's items with no past row, and those items."""
    items = catalog.item_id[~catalog.item_id.isin(period.past.item_id)]
    return period._replace(truth=period.truth[period.truth.item_id.isin(items)]), items


def ours(folder: Path, log: str, seeds: int, earlier: int = 0) -> dict[str, Any]:
    period, catalog, found = cut(folder, log, earlier=earlier), read_catalog(folder, log), {}
    among_unsold, items = unsold(period, catalog)
    for variant in ("none", "catalog", "shuffled"):
        runs = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as name:
                work, order = Path(name), np.random.default_rng(seed).permutation(catalog.item_id.to_numpy())
                (catalog.assign(item_id=order) if variant == "shuffled" else catalog).to_parquet(work / "items.parquet")
                given = [] if variant == "none" else [f"catalog={work / 'items.parquet'}"]
                run = fit(period.past, [*given, f"seed={seed}"], work)
                runs.append(
                    {"ndcg": ndcg(run, period), "rows_per_second": Run(run).metrics["train"]["rows_per_second"]}
                )
                if given:
                    (work / "unsold.txt").write_text("\n".join(items) + "\n")
                    runs[-1]["unsold_ndcg"] = ndcg(run, among_unsold, f"items={work / 'unsold.txt'}")
        found[f"{log} {variant}"] = pd.DataFrame(runs).to_dict("list")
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
    catalog, found = read_catalog(folder, log), {}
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
    given = parser.parse_args()
    for log, part in itertools.product(given.logs, given.parts):
        found = ours(given.folder, log, given.seeds) if part == "ours" else tuned_peers(given.folder, log)
        records.save(RECORD, records.load(RECORD) | found)
        print(*(f"{key}: {figures}" for key, figures in found.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
