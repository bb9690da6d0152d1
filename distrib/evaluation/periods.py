"""A scored period: the one record of `train`'s held-out splits, a backtest's periods and an update's nights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distrib.data.dataset import NANOSECONDS, Dataset
from distrib.evaluation.lift import PairedSums, lift_of, paired_sums
from distrib.evaluation.scoring import Scored


@dataclass(frozen=True, kw_only=True)
class ScoredPeriod:
    split: str | None = None  # the name of its rows in the dataset; format 2 stored none
    start: str | None  # in UTC; None without times
    end: str | None  # a row at this time is the next period's
    rows: int
    scores: dict[str, dict[str, Any]]  # each model's metrics, and then each baseline's
    lift: dict[str, dict[str, Any]]  # by model
    sums: dict[str, PairedSums] = field(default_factory=dict)  # by model, to pool the lifts of several periods
    spread: dict[str, float | None] = field(default_factory=dict)  # of each model's NDCG over seeds
    half_lives: dict[str, float | None] = field(default_factory=dict)  # the baselines'
    held: str | None = None  # why its rows were not learnt

    @classmethod
    def of(
        cls, dataset: Dataset, split: str, models: Mapping[str, Scored], baselines: Mapping[str, Scored], **more: Any
    ) -> "ScoredPeriod":
        start, end = map(_iso, dataset.bounds[split]) if dataset.bounds.get(split) else (None, None)
        theirs = {name: scored.ndcg for name, scored in baselines.items()}
        sums = {name: paired_sums(scored.ndcg, theirs) for name, scored in models.items()}
        # A run of the method `popular` stands in that baseline's place.
        everyone = {**models, **{name: scored for name, scored in baselines.items() if name not in models}}
        return cls(
            split=split,
            start=start,
            end=end,
            rows=dataset.manifest["rows"][split],
            scores={name: scored.metrics for name, scored in everyone.items()},
            lift={name: lift_of(own) for name, own in sums.items()},
            sums=sums,
            **more,
        )

    def stored(self) -> dict[str, Any]:
        """An entry of `periods` in metrics.json."""
        return {key: value for key, value in vars(self).items() if value or key in ("start", "end", "rows")}

    @property
    def model(self) -> str:
        """The first."""
        return next(iter(self.scores))

    @property
    def users(self) -> int:
        return self.scores[self.model]["users"]

    @property
    def is_evidence(self) -> bool:
        """It had users to score, its rows were sound, and the model had learnt all that the baselines had."""
        return bool(self.users) and not self.held and not any(each.get("stale") for each in self.scores.values())


def periods_in(metrics: Mapping[str, Any]) -> list[ScoredPeriod]:
    """Of a metrics.json. An update of format 2 has only `nights`, whose lifts and sums do not name their model."""
    if "periods" in metrics:
        return [ScoredPeriod(**stored) for stored in metrics["periods"]]
    return [
        ScoredPeriod(**night | {key: {next(iter(night["scores"])): night[key]} for key in ("lift", "sums")})
        for night in metrics.get("nights", [])
    ]


def mean_over_seeds(seeds: Sequence[Any]) -> Any:
    """Of objects with the same keys. What no seed changes, such as a count of users, keeps its type."""
    first = seeds[0]
    if isinstance(first, dict):
        return {key: mean_over_seeds([seed[key] for seed in seeds if key in seed]) for key in first}
    return first if all(seed == first for seed in seeds) else np.mean(seeds, axis=0).tolist()


def spread_of(seeds: Sequence[float | None]) -> float | None:
    """The standard deviation."""
    return None if len(seeds) < 2 or None in seeds else float(np.std(np.array(seeds), ddof=1))


def _iso(nanoseconds: int) -> str:
    unit = "ns" if nanoseconds % NANOSECONDS else "s"
    return f"{np.datetime_as_string(np.datetime64(nanoseconds, 'ns'), unit)}+00:00"  # type: ignore[call-overload]
