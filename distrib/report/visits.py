"""What a page says of visits: the lists that follow a user's first rows of a period."""

from collections.abc import Mapping, Sequence
from typing import Any

from distrib.evaluation.lift import lift_of, pooled
from distrib.evaluation.metrics import K
from distrib.evaluation.visit_scores import MODEL, MOST_VISITS, RIVALS
from distrib.evaluation.visits import ROWS_SHOWN
from distrib.report.elements import Cell, Grid, mean_cell
from distrib.report.findings import Findings
from distrib.report.summary import Lift

# By model, what `score_visits` gave in each period.
VisitScores = Mapping[str, Sequence[Mapping[str, Any]]]

_PARTS = {"All users": None, "Returning users": "warm", "Visitors": "cold"}


def visits_notes(scores: VisitScores, leader: str) -> list[str]:
    periods = [*filter(None, scores.get(leader, ()))]
    if not periods or (lift := Lift(**lift_of(pooled([each["sums"] for each in periods])))).value is None:
        return []
    interval = f" (95% interval: {lift.range})" if lift.interval else ""
    return [f"Shown a user's first rows, {leader} scores {lift.percent} against {lift.baseline}{interval}."]


def visits_table(scores: VisitScores, labels: Mapping[str, Cell]) -> Grid | None:
    found = [(name, MODEL, Findings([*filter(None, own)], K)) for name, own in scores.items() if any(own)]
    if not found:
        return None
    first = found[0][2]
    found += [(name, name, first) for name in RIVALS if name in first.periods[0] and name not in scores]
    rows = [
        [labels.get(name, Cell(name)), *(mean_cell(own.mean(key, "NDCG", part)) for part in _PARTS.values())]
        for name, key, own in found
    ]
    caption = (
        f"NDCG@{K} for up to {MOST_VISITS:,} users a period, who are shown as many as {ROWS_SHOWN} of their first rows "
        "in it and scored on the rest. Visitors have no earlier row. item_to_item lists the shown items' neighbours."
    )
    return Grid("After a user's first rows", ["", *_PARTS], rows, caption)
