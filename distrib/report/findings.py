"""What the first screen says beside the lift: large losses, the hits' value, and the users who are left out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrib.evaluation.baselines import BUY_AGAIN, POPULAR
from distrib.report.elements import Cell, Grid
from distrib.report.estimates import Mean, mean_in

# A loss is large where the leader has less than this share of a rival's score. Overall, any loss is.
_LARGE_LOSS = 0.8
# What to call it, the users that it is over, and the metric.
_PARTS = (
    ("overall", None, "NDCG"),
    ("for returning users", "warm", "NDCG"),
    ("for new users", "cold", "NDCG"),
    ("on items that are new to the user", None, "new_recall"),
    ("on items that the user has had before", None, "repeat_recall"),
    ("on the value of its hits", None, "hit_value"),
)


class Findings(NamedTuple):
    periods: Sequence[Mapping[str, Mapping[str, Any]]]  # each candidate's metrics, as in metrics.json
    k: int
    value: str | None = None  # the catalogue's column

    def mean(self, name: str, metric: str, part: str | None = None) -> Mean | None:
        """Each period weighs as much as it has users. The interval takes the periods to be independent."""
        parts = [each[name].get(part, {}) if part else each[name] for each in self.periods if name in each]
        found = [(each["users"], mean) for each in parts if (mean := mean_in(each, f"{metric.lower()}@{self.k}"))]
        if not found:
            return None
        shares = np.array([users for users, _ in found]) / sum(users for users, _ in found)
        reaches = [mean.value if mean.reach is None else mean.reach for _, mean in found]
        return Mean(float(shares @ [mean.value for _, mean in found]), math.hypot(*shares * reaches))

    def losses(self, leader: str, rivals: Sequence[str]) -> list[str]:
        """Each against the best of the rivals to whom the loss there is large and beyond chance."""
        sentences = []
        for words, part, metric in _PARTS:
            own = self.mean(leader, metric, part)
            theirs = {name: mean for name in rivals if (mean := self.mean(name, metric, part))}
            for rival, best in sorted(theirs.items(), key=lambda each: -each[1].value):
                if own is None or own.value >= (_LARGE_LOSS if words != "overall" else 1) * best.value:
                    break
                if best.value - own.value <= math.hypot(own.reach or 0, best.reach or 0):
                    continue
                unit = "recall" if metric.endswith("recall") else metric.replace("hit_value", f"{self.value} per user")
                sentences.append(
                    f"{leader} loses {words}: it reaches {own.value / best.value:.0%} of {rival}'s {unit} "
                    f"({_figure(own.value)} against {_figure(best.value)})."
                )
                break
        return sentences

    def worth(self, leader: str, rival: str) -> str:
        if self.value is None:
            return ""
        (hits, value), (their_hits, their_value) = self._per_hundred(leader), self._per_hundred(rival)
        return (
            f"For those 100 users, {leader} has {hits} hits with a value of {value} by {self.value}, and {rival} has "
            f"{their_hits} with {their_value}. Users chose these items without seeing the lists, "
            "so this is no forecast of sales."
        )

    def value_table(self, labels: Mapping[str, Cell]) -> Grid | None:
        if self.value is None:
            return None
        rows = [[label, *map(Cell, self._per_hundred(name))] for name, label in labels.items()]
        caption = f"Each hit counts once, at the catalogue's {self.value}. An item that has none counts as 0."
        return Grid("Hits and their value, for every 100 users", ["", "Hits", "Their value"], rows, caption)

    def unserved(self, leader: str, system: str) -> list[str]:
        scores = {name: mean for name in (leader, POPULAR, BUY_AGAIN) if (mean := self.mean(name, "NDCG", "unserved"))}
        if not scores:
            return []
        own = [each[leader] for each in self.periods]
        apart, served = (
            sum(each.get("sampled_from", each["users"]) for each in part)
            for part in ([each["unserved"] for each in own if "unserved" in each], own)
        )
        figures = ", ".join(f"{name} {mean.value:.4f}" for name, mean in scores.items())
        return [
            f"{system} does not serve {apart / (apart + served):.1%} of the users. They are left out of every other "
            f"figure, so they do not count against it. Their NDCG@{self.k} is: {figures}."
        ]

    def _per_hundred(self, name: str) -> tuple[str, str]:
        precision, value = self.mean(name, "precision"), self.mean(name, "hit_value")
        assert precision and value
        return f"{100 * self.k * precision.value:,.1f}", f"{100 * value.value:,.2f}"


def _figure(value: float) -> str:
    return f"{value:.4f}" if value < 1 else f"{value:,.2f}"
