"""Do weights predict purchases better than all events alike, and than purchases alone?

Usage: python -m benchmarks.accuracy.events LOGS_FOLDER [--seeds 3]

Each way trains on the first 90% of Tmall's log of events. It is scored on the purchases that follow, of brands that the
user had not bought before, for the users who have a past row. Results go to benchmarks/results/events.json.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import records
from benchmarks.accuracy.protocols import read_rows
from benchmarks.future.cut import PAIR, Cut, K, without
from benchmarks.future.running import fit, lists_of

_PURCHASES = ["hits=[buy]", "seen=[buy]"]
WAYS = {
    "weights": ["weights={click:1,favourite:2,cart:3,buy:5}", *_PURCHASES],
    "all events": _PURCHASES,
    "purchases only": ["where=event = 'buy'"],
}


def purchases_to_come(rows: pd.DataFrame) -> Cut:
    is_past, is_purchase = rows.timestamp <= rows.timestamp.quantile(0.9), rows.event == "buy"
    later = rows.loc[~is_past & is_purchase & rows.user_id.isin(rows.user_id[is_past]), PAIR]
    return Cut(rows[is_past], without(later.drop_duplicates(), rows[is_past & is_purchase]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    period, figures = purchases_to_come(read_rows(given.folder / "tmall-events.parquet")), {}
    by_user: dict[str, pd.Series] = {}
    for way, options in WAYS.items():
        seeds = []
        for seed in range(given.seeds):
            with tempfile.TemporaryDirectory() as work:
                run = fit(period.past, [*options, f"seed={seed}"], Path(work))
                seeds.append(period.ndcg(lists_of(run, period, K)))
        by_user[way] = pd.concat(seeds, axis=1).mean(axis=1)
        gaps = by_user["weights"] - by_user[way]
        scores, reach = [each.mean() for each in seeds], 1.96 * gaps.sem()
        figures[way] = {"ndcg": scores, "users": len(gaps), "below_weights": gaps.mean(), "reach_at_95": reach}
        print(f"{way}: NDCG@{K} {np.mean(scores):.4f}, {gaps.mean():.4f} ± {reach:.4f} below the weights", flush=True)
    records.save("events", figures)


if __name__ == "__main__":
    main()
