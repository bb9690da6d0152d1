"""The sections about the candidates: shift, the dial, reach and training."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distrib.data.preparation.assemble import popularity_shift
from distrib.evaluation.metrics import PREFERENCE_K, THIRDS
from distrib.evaluation.shift import item_weights
from distrib.report.charts import Axis, Chart, Point, Series, percent, points_of
from distrib.report.elements import Cell, Figure, Grid, Section, counted, mean_cell, p_value, signed
from distrib.report.estimates import Estimate, Mean, Standings, mean_in
from distrib.report.measure import FLATTENING, DialPoint, Evidence, Measured
from distrib.report.popularity import item_counts

_MOST_CURVE_POINTS = 200

# By candidate. One that was not scored there is absent.
Contest = dict[str, Estimate]


def shift(evidence: Evidence) -> Section:
    scope, dataset = evidence.scope, evidence.scope.dataset
    train, main = item_counts(dataset, "train"), item_counts(dataset, scope.main)
    sizes = {split: popularity_shift(train, item_counts(dataset, split)) for split in scope.truths}
    own = {
        f"{split.removeprefix('test_')}\nKL {sizes[split]:.2f}": {
            each.name: each.splits[split].ndcg[0] for each in evidence.measured if split in each.splits
        }
        for split in sorted(sizes, key=sizes.__getitem__)
    }
    reweighted = {}
    for flattening in FLATTENING:
        counts = main * item_weights(scope.learnt.item_counts, np.arange(len(main)), flattening)
        size = popularity_shift(train, counts * main.sum() / counts.sum())
        reweighted[f"f = {flattening:g}\nKL {size:.2f}"] = {
            each.name: each.splits[scope.main].ndcg[flattening] for each in evidence.measured
        }
    return Section(
        "shift",
        "Accuracy under shift",
        "KL measures how far a split's item counts are from the training split's. A small split has some KL from "
        "sampling alone. Whiskers are 95% intervals over users.",
        [
            Figure(
                "On the dataset's own splits",
                _contests_chart(evidence, own, "Split, in order of shift"),
                "Runs stop early on valid, which flatters them there. Other systems' lists are scored on it only with "
                "split=valid.",
            ),
            Figure(
                f"On {scope.main}, as popularity flattens",
                _contests_chart(evidence, reweighted, "Flattening"),
                "Each held-out item is weighted by its training count to the power −f. At 0 the split is as logged; "
                "at 1 popularity in training brings no advantage.",
            ),
            _contests_table(evidence, own, "Paired tests on the dataset's own splits"),
            _contests_table(evidence, reweighted, f"Paired tests on {scope.main}, as popularity flattens"),
        ],
    )


def _contests_chart(evidence: Evidence, contests: dict[str, Contest], title: str) -> Chart:
    series = [
        Series(name, pen, [Point(x, each[name].mean()) for x, each in enumerate(contests.values()) if name in each])
        for name, pen in evidence.pens.items()
    ]
    x = Axis(title, ticks=dict(enumerate(contests)), margin=0.25)
    return Chart(x, Axis(evidence.metric, from_zero=True), series, dodge=True)


def _contests_table(evidence: Evidence, contests: dict[str, Contest], title: str) -> Grid:
    columns = [Standings(contest, len(contests)) for contest in contests.values()]

    def cell(name: str, standings: Standings) -> Cell:
        if name not in standings.estimates:
            return Cell("–")
        mean, gap = mean_cell(standings.estimates[name].mean()), standings.gaps.get(name)
        note = "\n".join([mean.note, p_value(gap) if gap else "highest"]).strip()
        return Cell(mean.text, note, strong=name in standings.contenders)

    return Grid(
        title,
        ["", *contests],
        [[evidence.label(name), *(cell(name, standings) for standings in columns)] for name in evidence.pens],
        f"{evidence.metric}. Bold marks the highest in a column and those that cannot be told from it. p is against "
        "the highest, corrected for every pair in every column.",
    )


def dial_charts(evidence: Evidence) -> list[Chart]:
    """What the dial does to accuracy as logged, and to accuracy once popularity has flattened."""

    def chart(title: str, score: Callable[[DialPoint], Mean]) -> Chart:
        series = _dial_series(evidence, lambda point: Point(point.dial, score(point)))
        x = Axis("← niche · the dial · popular →", lambda dial: signed(dial, "g"))
        return Chart(x, Axis(f"{evidence.metric}, {title}", from_zero=True), series, dodge=True)

    return [chart("as logged", lambda point: point.logged), chart("flattened", lambda point: point.flattened)]


def _dial_series(evidence: Evidence, place: Callable[[DialPoint], Point]) -> list[Series]:
    return [
        Series(each.name, evidence.pens[each.name], [place(at)._replace(ringed=not at.dial) for at in each.dial])
        for each in evidence.measured
        if each.dial
    ]


def dial_basis(evidence: Evidence) -> str:
    scope = evidence.scope
    total = len(scope.truths[scope.dial_split].users())
    sample = f"a fixed sample of {len(scope.dial_users):,} of " * (len(scope.dial_users) < total)
    return (
        f"Measured on {scope.dial_split}, over {sample}its {counted(total, 'user')}. "
        "Flattened weights each held-out item by one over its training count. The ring is the run's own setting."
    )


def dial(evidence: Evidence) -> Section | None:
    turned = [each for each in evidence.measured if each.dial]
    if not turned:
        return None

    def best(each: Measured, score: Callable[[DialPoint], float]) -> Cell:
        point = max(each.dial, key=lambda point: (score(point), -abs(point.dial)))
        return Cell(signed(point.dial, "g"), f"{score(point):.4f}")

    rows = [
        [
            evidence.label(each.name),
            Cell(signed(each.candidate.runs[0].dial, "g")),
            best(each, lambda point: point.logged.value),
            best(each, lambda point: point.flattened.value),
        ]
        for each in turned
        if each.candidate.runs
    ]
    logged, flattened = dial_charts(evidence)
    coverage = Chart(
        Axis("Coverage: the share of items in any list", percent, from_zero=True),
        logged.y,
        _dial_series(evidence, lambda at: Point(at.coverage, Mean(at.logged.value, None), signed(at.dial, "g"))),
    )
    return Section(
        "dial",
        "The popularity dial",
        "popularity=X in evaluate and recommend moves a run between niche and popular items, with no retraining. "
        + dial_basis(evidence),
        [
            Figure("If popularity stays as logged", logged),
            Figure("If popularity flattens", flattened),
            Figure("Accuracy against coverage", coverage, "Labels are the dial."),
            Grid(
                "The best setting among those tried",
                ["", "Built\nin", "As\nlogged", "Flattened"],
                rows,
                f"With its {evidence.metric}. A setting adds to the dial that is built into the run.",
                size="half",
            ),
        ],
    )


def reach(evidence: Evidence) -> Section:
    scope, k = evidence.scope, evidence.scope.k
    scores = {each.name: each.splits[scope.main] for each in evidence.measured}
    recalls, exposure = [], []
    for name, each in scores.items():
        means = [mean_in(each.metrics, f"{third}_recall@{k}") for third in THIRDS]
        recalls.append(Series(name, evidence.pens[name], [Point(x, mean) for x, mean in enumerate(means) if mean]))
        spread = points_of(np.log10(list(each.spread)), each.spread.values())
        exposure.append(Series(name, evidence.pens[name], spread, markers=False))
    accuracy = {f"ndcg@{k}": evidence.metric, f"recall@{k}": f"Recall@{k}"}
    accuracy |= {f"{third}_recall@{k}": f"{third.capitalize()}\nrecall" for third in THIRDS}
    if any(f"preference_precision@{PREFERENCE_K}" in each.metrics for each in scores.values()):
        accuracy[f"preference_precision@{PREFERENCE_K}"] = f"Preference\nP@{PREFERENCE_K}"
    thirds = Axis("Held-out items", ticks=dict(enumerate(THIRDS)), margin=0.3)
    powers = range(len(str(scope.learnt.num_items)))
    most_shown = Axis(
        "Number of items, most recommended first", ticks={power: _power_of_ten(power) for power in powers}
    )
    return Section(
        "reach",
        "Head, tail and coverage",
        f"On {scope.main}. The {counted(scope.learnt.num_items, 'item')} with a training row are cut into equal "
        "thirds by their count.",
        [
            Figure(
                "Recall by popularity",
                Chart(thirds, Axis(f"Recall@{k}", from_zero=True), recalls, dodge=True),
                "Items with no training row count as tail.",
            ),
            Figure(
                "How far the lists spread",
                Chart(most_shown, Axis("Share of all places in the lists", percent, from_zero=True), exposure),
                "The further to the right a line rises, the more items share the lists.",
            ),
            Grid(
                "Accuracy",
                ["", *accuracy.values()],
                [
                    [evidence.label(name), *(mean_cell(mean_in(each.metrics, key)) for key in accuracy)]
                    for name, each in scores.items()
                ],
            ),
            Grid(
                "What the lists hold",
                [
                    "",
                    "Coverage",
                    "Gini",
                    "Mean training\ncount",
                    *(f"{third.capitalize()}\nplaces" for third in THIRDS),
                ],
                [
                    [
                        evidence.label(name),
                        Cell(f"{each.metrics[f'coverage@{k}']:.1%}"),
                        Cell(f"{each.metrics[f'gini@{k}']:.3f}"),
                        mean_cell(mean_in(each.metrics, f"mean_popularity@{k}"), 1),
                        *(Cell(f"{share:.1%}") for share in each.places_by_third),
                    ]
                    for name, each in scores.items()
                ],
                f"Over the lists of {counted(len(scope.users[scope.main]), 'user')}; coverage grows with that number.",
            ),
        ],
    )


def _power_of_ten(power: int) -> str:
    return f"{10 ** (power % 3)}{' kMG'[power // 3]}".strip()


def training(evidence: Evidence) -> Section | None:
    summaries = {
        each.name: each.candidate.runs[0].metrics.get("train") for each in evidence.measured if each.candidate.runs
    }
    trained = {name: summary for name, summary in summaries.items() if summary and summary["steps"]}
    if not trained:
        return None
    blocks: list[Figure | Grid] = []
    for key, title, axis, caption in [
        (
            "valid",
            "Validation score",
            "NDCG@20, as each run judged it",
            "Runs differ in how they reweight and dial it.",
        ),
        ("loss", "Training loss", "Loss a row", "Each method has its own loss, so compare shapes, not heights."),
    ]:
        curves = {name: _curve(summary, key) for name, summary in trained.items()}
        if series := [
            Series(name, evidence.pens[name], curve, markers=False) for name, curve in curves.items() if curve
        ]:
            chart = Chart(Axis("Epoch", whole=True), Axis(axis), series)
            blocks.append(Figure(title, chart, f"The ring is the epoch that was kept. {caption}"))
    rows = [
        [
            evidence.label(name, f"{counted(summary['ranks'], 'rank')} on {summary['device']}"),
            Cell(f"{summary['seconds'] / summary['epochs']:,.2f}"),
            Cell(f"{summary['chosen_epoch']:.4g}", f"of {summary['epochs']:.4g}"),
            Cell(f"{summary['seconds']:,.1f}"),
            Cell(f"{summary['rows_per_second']:,.0f}"),
        ]
        for name, summary in trained.items()
    ]
    header = ["", "Seconds\nan epoch", "Epoch\nkept", "Seconds\nin all", "Rows a\nsecond"]
    blocks.append(Grid("Cost", header, rows, "Without start-up, evaluation and saving, on each run's own machine."))
    return Section("training", "Learning curves", "Of each run's first fit; of several seeds, the first one's.", blocks)


def _curve(summary: dict[str, Any], key: str) -> list[Point]:
    points = [
        Point(point["epoch"], Mean(point[key], None), ringed=point["step"] == summary["chosen_step"])
        for point in summary["curve"]
        if key in point
    ]
    stride = len(points) // _MOST_CURVE_POINTS + 1
    return [point for at, point in enumerate(points) if at % stride == 0 or point.ringed or point is points[-1]]
