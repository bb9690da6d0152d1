"""The tables behind a page's verdict."""

from collections.abc import Mapping, Sequence
from typing import Any

from distrib.report.elements import Bar, Cell, Grid, Section, counted, mean_cell, p_value, signed
from distrib.report.estimates import Standings, mean_in
from distrib.report.summary import Standing, period_labels

_MOST_PERIODS_SHOWN = 60


def statistics(standing: Standing | None, tables: Sequence[Grid | None]) -> Section:
    lead = "NDCG is 1 where a list begins with all that the user went on to choose, and 0 where it has none of it."
    blocks = [*tables, standing and _periods_table(standing)]
    return Section("statistics", "The statistics", lead, [block for block in blocks if block])


def standings_table(standings: Standings, labels: Mapping[str, Cell], metric: str) -> Grid:
    means = {name: standings.estimates[name].mean() for name in standings.order}
    width = max(mean.ends[1] for mean in means.values()) or 1
    has_seeds = any(estimate.spread is not None for estimate in standings.estimates.values())
    rows = []
    for name, mean in means.items():
        low, high, value = (each / width * 100 for each in (*mean.ends, mean.value))
        pen, spread = labels[name].pen, standings.estimates[name].spread
        bar = Cell("", bar=pen and Bar(low, value, high, pen.color))
        tested = [Cell(""), Cell("highest", strong=True)]
        if gap := standings.gaps.get(name):
            tested = [
                Cell(signed(gap.difference.value), mean_cell(gap.difference).note),
                Cell("worse" if gap.is_clear else "cannot tell", p_value(gap)),
            ]
        seeds = [Cell("–" if spread is None else f"{spread:.4f}")] * has_seeds
        rows.append([labels[name], bar, mean_cell(mean), *seeds, *tested])
    caption = (
        "± is a 95% interval over users. Gaps are tested in pairs, user by user, so they can be clear where the "
        "candidates' own intervals overlap. Their intervals and p-values are corrected for "
        f"{counted(standings.comparisons, 'comparison')} (Bonferroni). "
    ) + (
        "A model with several seeds is their mean, and its gaps allow for their spread, a standard deviation."
        if has_seeds
        else "They do not cover the luck of a training seed."
    )
    header = ["", "", metric, *["Spread\nover seeds"] * has_seeds, "Gap", "Test"]
    return Grid("Standings", header, rows, caption, size="wide standings")


def parts_table(scores: Mapping[str, Mapping[str, Any]], labels: Mapping[str, Cell], k: int, of: str) -> Grid:
    """`scores` holds each candidate's object for one split, as in metrics.json."""
    columns: dict[str, tuple[str | None, str]] = {
        f"Returning users'\nNDCG@{k}": ("warm", f"ndcg@{k}"),
        f"New users'\nNDCG@{k}": ("cold", f"ndcg@{k}"),
        f"Unserved users'\nNDCG@{k}": ("unserved", f"ndcg@{k}"),
        "Recall of\nnew items": (None, f"new_recall@{k}"),
        "Recall of\nrepeats": (None, f"repeat_recall@{k}"),
    }
    means = {
        title: {name: mean_in(each.get(part, {}) if part else each, key) for name, each in scores.items()}
        for title, (part, key) in columns.items()
    }
    means = {title: column for title, column in means.items() if any(column.values())}
    rows = [
        [labels[name], *(mean_cell(each[name]) for each in means.values()), Cell(f"{own['unrankable_share']:.1%}")]
        for name, own in scores.items()
    ]
    caption = "The last column is the share of what users chose that the candidate had no way to list, as it was new."
    return Grid(f"Who and what was served, {of}", ["", *means, "Could not\nbe ranked"], rows, caption)


def _periods_table(standing: Standing) -> Grid | None:
    if not standing.periods:
        return None
    rows = [
        [
            Cell(label.replace("\n", " ")),
            *(mean_cell(period.scores.get(name)) for name in standing.pens),
            Cell(period.lift.percent, period.lift.range),
        ]
        for label, period in zip(period_labels(standing.periods), standing.periods, strict=True)
    ]
    rival = standing.against or "each period's best baseline"
    caption = f"NDCG@{standing.k}, and the lift of {standing.leader} over {rival}."
    return Grid("By period", ["From (UTC)", *standing.pens, "Lift"], rows[-_MOST_PERIODS_SHOWN:], caption)
