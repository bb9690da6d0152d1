"""A backtest's files of scores. Seeds are repeats of one method, so its figures are their mean."""

import csv
import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import files
from distrib.data.dataset import Dataset
from distrib.data.spreadsheet import escaped
from distrib.evaluation.lift import lift_of, paired_sums
from distrib.evaluation.metrics import K
from distrib.evaluation.periods import ScoredPeriod, mean_over_seeds, spread_of
from distrib.evaluation.scoring import Scored
from distrib.evaluation.visit_scores import visits_over_seeds
from distrib.jobs.backtest_options import Backtest

# One ranking on one period: its `metrics`, each user's `ndcg`, and a few users' `lists`. A method has `visits`.
PeriodRecord = dict[str, Any]
# By name, then by seed, then by period.
RecordsByName = Mapping[str, Sequence[Sequence[PeriodRecord]]]

NDCG = f"ndcg@{K}"
_POOLED = (NDCG, f"recall@{K}", f"precision@{K}", f"hit_ratio@{K}", f"hit_value@{K}", "unrankable_share")


def write(
    folder: files.Location,
    dataset: Dataset,
    plan: Backtest,
    methods: RecordsByName,
    systems: Mapping[str, Sequence[PeriodRecord]],
    baselines: Mapping[str, Sequence[PeriodRecord]],
    users: Sequence[np.ndarray],
    example_users: Sequence[list[int]],
) -> None:
    everyone = {**methods, **{name: [records] for name, records in (*systems.items(), *baselines.items())}}
    seeds, against = plan.seeds, plan.options.against
    rivals = [against] if against else list(baselines)
    models = [name for name in (*methods, *systems) if name not in rivals]
    places = np.repeat(np.arange(len(users)), [len(each) for each in users])
    codes = np.concatenate(users)
    ndcg = {
        name: np.mean([np.concatenate([record["ndcg"] for record in seed]) for seed in by_seed], axis=0)
        for name, by_seed in everyone.items()
    }

    def scored(place: int, names: Iterable[str]) -> dict[str, Scored]:
        metrics = {name: mean_over_seeds([seed[place]["metrics"] for seed in everyone[name]]) for name in names}
        return {name: Scored(own, ndcg[name][places == place]) for name, own in metrics.items()}

    periods = [
        dataclasses.replace(
            ScoredPeriod.of(dataset, split, scored(place, models), scored(place, rivals)),
            scores={name: own.metrics for name, own in scored(place, everyone).items()},
            spread={name: spread_of([seed[place]["metrics"].get(NDCG) for seed in methods[name]]) for name in methods},
            half_lives={name: records[place]["half_life"] for name, records in baselines.items()},
        )
        for place, split in enumerate(dataset.splits[2:])
    ]
    # A user who comes in several periods is one observation.
    owners = np.unique(codes, return_inverse=True)[1]
    totals = {name: np.bincount(owners, values) for name, values in ndcg.items()}
    pooled = {name: [_pooled(seed) for seed in by_seed] for name, by_seed in everyone.items()}
    overall = {
        "scores": {name: mean_over_seeds(by_seed) for name, by_seed in pooled.items()},
        "spread": {name: spread_of([seed.get(NDCG) for seed in pooled[name]]) for name in methods},
        "lift": {name: lift_of(paired_sums(totals[name], {each: totals[each] for each in rivals})) for name in models},
    }
    examples = [
        {"users": shown, "lists": {name: by_seed[0][place]["lists"] for name, by_seed in everyone.items()}}
        for place, shown in enumerate(example_users)
    ]
    files.write_json(folder / "examples.json", examples)
    table = io.BytesIO()
    pq.write_table(pa.table({"period": places + 1, "user": codes} | {f"{NDCG}:{n}": v for n, v in ndcg.items()}), table)
    files.write_bytes(folder / "scores.parquet", table.getvalue())
    files.write_bytes(folder / "scores.csv", _csv(periods, everyone, dict.fromkeys(methods, seeds)).encode())
    names: dict[str, Any] = {"methods": list(methods), "baselines": list(baselines), "seeds": list(seeds)}
    faults = {
        name: {key: sum(record["faults"][key] for record in records) for key in records[0]["faults"]}
        for name, records in systems.items()
    }
    names |= {"recommendations": faults, "against": against, "value": plan.options.value}
    visits = {
        name: [visits_over_seeds([seed[place].get("visits") for seed in by_seed]) for place in range(len(periods))]
        for name, by_seed in methods.items()
    }
    scores = {"overall": overall, "periods": [each.stored() for each in periods], "visits": visits}
    files.write_json(folder / "metrics.json", names | scores)


def _pooled(periods: Sequence[PeriodRecord]) -> dict[str, Any]:
    """Each period weighs as much as it has users."""
    scored = [period["metrics"] for period in periods if period["metrics"]["users"]]
    sizes = [metrics["users"] for metrics in scored]
    keys = [key for key in _POOLED if scored and key in scored[0]]
    means = {key: float(np.average([metrics[key] for metrics in scored], weights=sizes)) for key in keys}
    return {"users": sum(sizes)} | means


def _csv(periods: Sequence[ScoredPeriod], everyone: RecordsByName, seeds: Mapping[str, Sequence[int]]) -> str:
    rows, names = [], escaped(pa.table({"name": list(everyone)}), every_sign=True)[0]["name"].to_pylist()
    for place, period in enumerate(periods):
        for shown, (name, by_seed) in zip(names, everyone.items(), strict=True):
            for seed, records in zip(seeds.get(name, [None]), by_seed, strict=True):
                metrics = records[place]["metrics"]
                row = {"period": place + 1, "start": period.start, "end": period.end, "method": shown, "seed": seed}
                row |= {key: value for key, value in metrics.items() if not isinstance(value, dict)}
                for part in ("warm", "cold"):
                    row |= {f"{part}_{key}": metrics.get(part, {}).get(key) for key in ("users", NDCG)}
                rows.append(row)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
