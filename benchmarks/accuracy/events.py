"""Do weights predict purchases better than all events alike, and than purchases alone?

    python -m benchmarks.accuracy.events [seeds=10]

Each way trains on the first 90% of the synthetic shop's log, and is scored on the purchases that follow. Every item
that a user has viewed is left out of all the lists, since the log has no pair twice.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import distrib
from benchmarks import records
from benchmarks.future.cut import PAIR, Cut, K
from distrib import options
from distrib.data.synth import SynthOptions, synth

WAYS: dict[str, dict[str, Any]] = {
    "weights": {"weights": {"view": 1, "purchase": 5}, "hits": ["purchase"]},
    "all events": {"hits": ["purchase"]},
    "purchases only": {"where": "event = 'purchase'"},
}


@dataclass(kw_only=True)
class Options:
    seeds: int = options.option("Logs to draw, each with its own training seed.", 10, minimum=1)


def scores_on(folder: Path, seed: int) -> dict[str, float]:
    synth(SynthOptions(out=str(folder / "shop.parquet"), events=True, seed=seed))
    rows = pd.read_parquet(folder / "shop.parquet").astype(dict.fromkeys(PAIR, str))
    is_past = rows.timestamp <= rows.timestamp.quantile(0.9)
    past, later = rows[is_past], rows[~is_past]
    cut = Cut(past, later.loc[(later.event == "purchase") & later.user_id.isin(past.user_id), PAIR])
    viewed, scores = pd.MultiIndex.from_frame(past[PAIR]), {}
    for way, given in WAYS.items():
        run = distrib.train(past, folder / way, seed=seed, options=given)
        lists = run.recommend_many(list(cut.users), K + int(past.user_id.value_counts().max())).to_pandas()
        lists = lists[~pd.MultiIndex.from_frame(lists[PAIR].astype(str)).isin(viewed)]
        scores[way] = float(cut.ndcg(lists.assign(rank=lists.groupby("user_id").cumcount() + 1)).mean())
    return scores


def main(given: Options) -> None:
    by_seed = []
    for seed in range(given.seeds):
        with tempfile.TemporaryDirectory() as folder:
            by_seed.append(scores_on(Path(folder), seed))
    figures = {way: [scores[way] for scores in by_seed] for way in WAYS}
    records.save("events", {"ndcg@20": figures})
    for way, scores in figures.items():
        print(f"{way}: NDCG@{K} {np.mean(scores):.4f} ({', '.join(f'{score:.4f}' for score in scores)})")


if __name__ == "__main__":
    main(options.build(Options, options.split_arguments(sys.argv[1:])))
