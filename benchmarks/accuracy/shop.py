"""Product pages, audiences and diversity, each on the tenth of a log that follows the rows of the model.

    python -m benchmarks.accuracy.shop data=FOLDER [logs=[online-retail,grocery]]

`together`: given one item of a later basket, the share of its page of 10 that is in that basket too. A basket is a
user's rows of one time. Near-copies, whose titles share half of their words, do not count.
`audience`: the share of an item's 50 users who go on to take it up, over the items that three or more users do.
`diversity`: NDCG@20 on new items, and the share of lists with four near-copies.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import distrib
from benchmarks import records
from benchmarks.future.cut import PAIR, cut, read_log
from distrib import options

# The catalogue's column that tells near-copies.
TITLES = {"online-retail": "description", "grocery": "product_type", "amazon-beauty": "title"}
_REPEATS = ("online-retail", "grocery")
_ITEMS, _PAGE, _AUDIENCE = 1500, 10, 50


@dataclass(kw_only=True)
class Options:
    data: str = options.option("The folder of the logs and their catalogues.")
    logs: list[str] = options.option("The logs.", ["online-retail", "amazon-beauty", "yelp-2019", "grocery"])


class Shop:
    def __init__(self, folder: Path, name: str, out: str) -> None:
        self.cut, rows = cut(folder, name), read_log(folder, name)
        self.later, self.ids = rows[rows.timestamp > self.cut.past.timestamp.max()], pd.Index(rows.item_id.unique())
        catalog, titles = folder / f"{name}.items.parquet", self.ids.to_series()
        given = {"repeats": name in _REPEATS} | ({"catalog": catalog} if name in TITLES else {})
        self.model = distrib.train(self.cut.past, out, options=given)
        if name in TITLES:
            titles = pd.read_parquet(catalog).astype({"item_id": str}).set_index("item_id")[TITLES[name]]
        words = titles.reindex(self.ids).fillna("").str.lower().str.findall(r"\w+").map(set).explode().dropna()
        self._words = self._by_item(words.index, pd.factorize(words)[0])

    def pages(self) -> dict[str, float]:
        past, later = (
            self._by_item(rows.item_id, rows.groupby(["user_id", "timestamp"]).ngroup())
            for rows in (self.cut.past, self.later)
        )
        asked = _sample(np.flatnonzero((past.sum(1) > 0) & (later.sum(1) > 0)))
        both = (past[asked] @ past.T).tocoo()
        counted = pd.DataFrame({"item_id": self.ids[asked[both.row]], "related_id": self.ids[both.col], "n": both.data})
        counted = counted[counted.item_id != counted.related_id].sort_values("n", ascending=False, kind="stable")
        pages = {
            kind: self.model.related(kind, _PAGE, items=self.ids[asked]).to_pandas() for kind in ("together", "similar")
        }
        figures = {}
        for kind, page in (pages | {"co-occurrence": counted.groupby("item_id").head(_PAGE)}).items():
            items, others = (self.ids.get_indexer(page[name].astype(str)) for name in ("item_id", "related_id"))
            hits = (later[items] * later[others]).sum(1) * (others >= 0) * ~self._are_copies(items, others)
            figures[kind] = float(hits.sum() / later[asked].sum() / _PAGE)
        return figures

    def audiences(self) -> dict[str, float]:
        past, truth = self.cut.past, self.cut.truth
        takers = truth.item_id[truth.item_id.isin(past.item_id)].value_counts().sort_index()
        items = _sample(takers.index[takers >= 3].to_numpy())
        lists = {"audience": self.model.audience(items, _AUDIENCE).to_pandas().astype(dict.fromkeys(PAIR, str))}
        for name, rows in (("most active", past), ("most active lately", past[-len(past) // 4 :])):
            pairs = pd.MultiIndex.from_product([rows.user_id.value_counts().index[:1000], items], names=PAIR)
            pairs = pairs[~pairs.isin(pd.MultiIndex.from_frame(past[PAIR]))]
            lists[name] = pairs.to_frame(index=False).groupby("item_id").head(_AUDIENCE)
        return {name: len(found.merge(truth, on=PAIR)) / len(items) / _AUDIENCE for name, found in lists.items()}

    def diversity(self, amount: float) -> dict[str, float]:
        lists = self.model.recommend_many(self.cut.users, only="new", diversity=amount).to_pandas()
        items = self.ids.get_indexer(lists.item_id.astype(str)).reshape(-1, 20)
        copies = self._are_copies(items.repeat(20, axis=1).ravel(), np.tile(items, 20).ravel()).reshape(-1, 20, 20)
        return {"ndcg@20": float(self.cut.ndcg(lists).mean()), "four copies": float((copies.sum(2).max(1) >= 4).mean())}

    def _by_item(self, items: pd.Series, columns: np.ndarray) -> sparse.csr_array:
        cells = np.ones(len(items)), (self.ids.get_indexer(items), columns)
        return sparse.csr_array(cells, (len(self.ids), columns.max() + 1)).sign()

    def _are_copies(self, items: np.ndarray, others: np.ndarray) -> np.ndarray:
        shared, sizes = (self._words[items] * self._words[others]).sum(1), self._words.sum(1)
        return (items >= 0) & (others >= 0) & (shared > 0) & (2 * shared >= sizes[items] + sizes[others] - shared)


def _sample(items: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(items)[:_ITEMS]


def main(given: Options) -> None:
    figures = records.load("shop")
    for name in given.logs:
        with tempfile.TemporaryDirectory() as folder:
            shop = Shop(Path(given.data), name, f"{folder}/run")
            amounts = {str(amount): shop.diversity(amount) for amount in (0, 0.3, 0.5, 0.7)}
            figures[name] = {"pages": shop.pages(), "audiences": shop.audiences(), "diversity": amounts}
        print(name, figures[name])
        records.save("shop", figures)


if __name__ == "__main__":
    main(options.build(Options, options.split_arguments(sys.argv[1:])))
