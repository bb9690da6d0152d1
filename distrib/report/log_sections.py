"""The sections about the log, and the papers' analyses."""

from datetime import timedelta

import numpy as np

from distrib.evaluation.metrics import THIRDS
from distrib.report import charts, popularity
from distrib.report.charts import Axis, Chart, Pen, Series, percent, points_of
from distrib.report.elements import Cell, Figure, Grid, Section, counted, moment_of, signed
from distrib.report.measure import Evidence
from distrib.report.ratings import FEWEST_RATINGS, Ratings

_MOVERS = 5
_DAY_SECONDS = 86400
# Apart from the candidates' pens, which start from the first colour.
_LOG_PENS = (charts.GREY, *map(charts.pen, (6, 4, 5, 7)))


def movement(evidence: Evidence) -> Section:
    scope, dataset = evidence.scope, evidence.scope.dataset
    splits = ["train", *scope.truths]
    tenths = [
        Series(split, _log_pen(number), points_of(range(11), popularity.shares_by_decile(scope.history, split)))
        for number, split in enumerate(splits)
    ]
    ticks: dict[float, str] = {tenth: str(tenth + 1) for tenth in range(10)} | {10: "new"}
    blocks: list[Figure | Grid] = [
        Figure(
            "Where each split's rows fall",
            Chart(
                Axis("Tenths of the items, most popular in training first", ticks=ticks),
                Axis("Share of liked rows", percent, from_zero=True),
                tenths,
            ),
            "New items have no training row. Even with no shift, held-out rows lean a little to the tail, as the "
            "tenths are cut by the training rows' own luck.",
        )
    ]
    if cohorts := popularity.cohorts(dataset, splits):
        blocks.append(_cohorts_figure(cohorts))
    for title, movers in zip(("Rose", "Fell"), popularity.movers(dataset, scope.main, _MOVERS), strict=True):
        rows = [[Cell(mover.name), Cell(f"{mover.before:.2%}"), Cell(f"{mover.after:.2%}")] for mover in movers]
        if rows:
            blocks.append(
                Grid(f"{title} most, in share of liked rows", ["Item", "train", scope.main], rows, size="half")
            )
    return Section("log", "How popularity moved", "From the log alone; no model is involved.", blocks)


def _log_pen(number: int) -> Pen:
    return _LOG_PENS[number % len(_LOG_PENS)]


def _cohorts_figure(cohorts: popularity.Cohorts) -> Figure:
    moments = list(map(moment_of, cohorts.times))
    form = "%Y-%m-%d" if moments[-1] - moments[0] > timedelta(days=7) else "%m-%d\n%H:%M"
    ticks: dict[float, str] = {period: moments[period].strftime(form) for period in popularity.COHORT_PERIODS}
    series = [
        Series(f"top of period {period + 1}", _log_pen(number), points_of(range(popularity.PERIODS), shares))
        for number, (period, shares) in enumerate(zip(popularity.COHORT_PERIODS, cohorts.shares, strict=True), 1)
    ]
    return Figure(
        "How long the top items last",
        Chart(
            Axis(f"{popularity.PERIODS} periods with equal numbers of rows (UTC)", ticks=ticks, margin=0.5),
            Axis("Share of the period's liked rows", percent, from_zero=True),
            series,
        ),
        f"Each line follows one period's top {counted(cohorts.size, 'item')}. Half the rows choose them and the "
        "other half measure them, so with no shift the lines are flat.",
    )


def papers(evidence: Evidence) -> Section:
    scope, dataset = evidence.scope, evidence.scope.dataset
    blocks: list[Figure | Grid] = [
        Grid(
            f"Liked rows of {split}",
            ["", *(f"{third}\nitems" for third in THIRDS)],
            [
                [Cell(f"{third} users"), *(Cell(f"{share:.1%}", shade=float(np.sqrt(share))) for share in row)]
                for third, row in zip(THIRDS, shares, strict=True)
            ],
            size="small",
        )
        for split, shares in popularity.shares_by_thirds(scope.history, ["train", *scope.truths]).items()
    ]
    if angles := _traits(evidence, "angle"):
        edges = np.linspace(0, 180, 61)
        series = [_histogram(name, evidence.pens[name], values, edges) for name, values in angles.items()]
        x = Axis("Angle", ticks={angle: f"{angle}°" for angle in range(0, 181, 45)})
        blocks.append(
            Figure(
                "Preference against popularity vectors",
                Chart(x, Axis("Share of items", percent), series),
                "The angle between each item's two vectors. InvCF aims at 90°, but unrelated vectors lie near it too.",
            )
        )
    if dataset.has_ratings:
        blocks += _rating_figures(evidence, Ratings(scope.history))
    return Section(
        "papers",
        "The papers' analyses",
        "From InvCF (Zhang et al., 2023) and TIDE (Zhao et al., 2022), wherever this log and these runs allow. "
        "Thirds are by training count; users and items with no training row count as tail.",
        blocks,
    )


def _traits(evidence: Evidence, trait: str) -> dict[str, np.ndarray]:
    return {each.name: each.traits[trait] for each in evidence.measured if trait in each.traits}


def _histogram(name: str, pen: Pen, values: np.ndarray, edges: np.ndarray) -> Series:
    shares = np.histogram(values, edges)[0] / len(values)
    return Series(name, pen, points_of(edges.repeat(2), [0, *shares.repeat(2), 0]), markers=False)


def _rating_figures(evidence: Evidence, ratings: Ratings) -> list[Figure]:
    def against(what: str, values: dict[str, tuple[Pen, np.ndarray]], caption: str) -> Figure:
        series = []
        for name, (pen, each) in values.items():
            means, tau = ratings.by_bin(each), ratings.kendall(each)
            label = name if tau is None else f"{name}, Kendall τ {signed(tau, '.3f')}"
            series.append(Series(label, pen, points_of(range(1, len(means) + 1), means)))
        x = Axis(f"Equal bins of items, from low to high {what}", whole=True)
        return Figure(f"Rating against {what}", Chart(x, Axis("Items' mean rating"), series), caption)

    caption = "On the training rows of items that somebody liked. Popularity counts every rating, liked or not."
    figures = [against("popularity", {"popularity": (charts.GREY, ratings.counts)}, caption)]
    if qualities := _traits(evidence, "quality"):
        caption = "TIDE means q to be an item's lasting quality, so ratings should rise with it."
        if evidence.scope.dataset.manifest["min_rating"] is not None:
            caption += " Here it learns from liked rows only, which helps."
        figures.append(against("q", {name: (evidence.pens[name], q) for name, q in qualities.items()}, caption))
    if evidence.scope.dataset.has_times and len((found := ratings.correlations()).values):
        sample = f", from a fixed sample of the {found.sampled_from:,} that have enough" if found.sampled_from else ""
        name = f"{counted(len(found.values), 'item')}, mean {signed(found.values.mean(), '.3f')}"
        figures.append(
            Figure(
                "Rating against recent clicks",
                Chart(
                    Axis("Correlation within an item"),
                    Axis("Share of items", percent),
                    [_histogram(name, charts.GREY, found.values, np.linspace(-1, 1, 21))],
                ),
                f"Of each rating with the item's clicks in the {found.window_seconds / _DAY_SECONDS:.4g} days before, "
                f"for items with {FEWEST_RATINGS} training ratings or more{sample}. Below 0, an item is rated lower "
                "while it is in fashion.",
            )
        )
    return figures
