"""The pages of a walk through many periods: a backtest, or a chain of nightly updates."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import files
from distrib.data.dataset import Dataset
from distrib.errors import UserError
from distrib.evaluation import lift
from distrib.evaluation.external import describe_file, describe_split
from distrib.evaluation.metrics import K
from distrib.evaluation.periods import ScoredPeriod, periods_in
from distrib.evaluation.truth import Truth
from distrib.jobs.nights import nights_of
from distrib.report import statistics
from distrib.report.candidates import BASELINES, SYSTEM
from distrib.report.elements import Cell, counted, pens_of
from distrib.report.estimates import Estimate, Standings, mean_in
from distrib.report.examples import examples_of
from distrib.report.findings import Findings
from distrib.report.page import Page
from distrib.report.summary import Lift, Period, Standing, summarize
from distrib.report.visits import visits_notes, visits_table
from distrib.runs.run import Run

_NDCG, _HIT_RATIO = f"ndcg@{K}", f"hit_ratio@{K}"
# The verdict is on the model as it now is, so older nights drop out of it.
_MOST_NIGHTS = 30

Entry = Mapping[str, Any]


def backtest_page(folder: files.Location) -> Page:
    metrics, dataset = files.read_json(folder / "metrics.json"), Dataset(folder / "dataset")
    names, overall = list(metrics["overall"]["scores"]), metrics["overall"]
    standings, against = _standings(folder, names, overall["spread"], len(metrics["seeds"])), metrics["against"]
    models = [name for name in standings.order if name in overall["lift"]]
    contenders = standings.among([*models, against] if against else names).contenders
    numbered = [(number, each) for number, each in enumerate(periods_in(metrics)) if each.users]
    standing = Standing(
        leader=models[0],
        lift=Lift(**overall["lift"][models[0]]),
        periods=[_period(each, models[0]) for _, each in numbered],
        hit_ratios={name: scores[_HIT_RATIO] for name, scores in overall["scores"].items()},
        pens=pens_of({name: name if name in BASELINES else None for name in names}),
        k=K,
        tied=[name for name in contenders[1:] if name in models],
        within_chance=any(name not in models for name in contenders),
        period_caption="Models and baselines had learnt every row before the period, and none of it.",
        against=against,
        systems=list(metrics["recommendations"]),
        findings=Findings([each.scores for each in periods_in(metrics)], K, metrics["value"]),
    )
    number, latest = numbered[-1]
    shown = files.read_json(folder / "examples.json")[number]
    lists = {name: shown["lists"][name] for name in (standing.leader, standing.lift.baseline)}
    examples = examples_of(Truth(dataset, f"period_{number + 1}"), np.array(shown["users"], np.int64), lists)
    users = counted(len(standings.estimates[standing.leader].users), "user")
    basis = f"This rests on NDCG@{K} over {counted(len(numbered), 'period')} and {users}."
    labels = _labels(standing)
    tables = [
        statistics.standings_table(standings, labels, f"NDCG@{K}"),
        statistics.parts_table(latest.scores, labels, K, "in the latest period"),
        visits_table(visits := metrics.get("visits", {}), labels),
        standing.findings.value_table(labels),
    ]
    notes = visits_notes(visits, standing.leader) + [
        f"{name}: {describe_file(faults)} {describe_split('these periods', faults, K, has_hits=True)}"
        for name, faults in metrics["recommendations"].items()
    ]
    return Page(
        "backtest", summarize(standing, basis, examples, notes), [statistics.statistics(standing, tables)], dataset
    )


def latest_of_chain(runs: Sequence[Run]) -> Run:
    """An update keeps the scores of every night before it, so the latest one tells the whole chain."""
    latest = max(runs, key=lambda run: len(nights_of(run)))
    for run in runs:
        if not run.manifest.updated_from:
            raise UserError(f"{run.path} is no update, so its scores are on other rows; report on the updates apart")
        if "nights" not in run.metrics:
            raise UserError(f"{run.path} is an update of format 1, which kept no scores; update it, and report on that")
        if (nights := nights_of(run)) != nights_of(latest)[: len(nights)]:
            raise UserError(f"{run.path} and {latest.path} are updates of different chains; report on each apart")
    return latest


def nights_page(run: Run) -> Page:
    name, metrics = run.options.method.name, run.metrics
    nights = [night for night in nights_of(run) if night.is_evidence][-_MOST_NIGHTS:]
    if not nights:
        raise UserError(f"no update up to {run.path} scored a fresh model, so there is nothing to report")
    sums = lift.pooled([night.sums[name] for night in nights])
    names, users = list(dict.fromkeys([name, *sums])), [night.users for night in nights]
    standing = Standing(
        leader=name,
        lift=Lift(**lift.lift_of(sums)),
        periods=[_period(night, name) for night in nights],
        hit_ratios={
            each: np.average([night.scores[each][_HIT_RATIO] for night in nights], weights=users) for each in names
        },
        pens=pens_of({each: each if each in BASELINES else None for each in names}),
        k=K,
        period_caption="Each update scored the model that was being served on its new rows, before learning them.",
        findings=Findings([night.scores for night in nights], K),
    )
    basis = f"This rests on NDCG@{K} over the latest {counted(len(nights), 'update')} with rows to score."
    tables = []
    if metrics["before"][name]["users"]:
        tables.append(statistics.parts_table(metrics["before"], _labels(standing), K, "in the latest update"))
    return Page("updates", summarize(standing, basis), [statistics.statistics(standing, tables)], run.dataset)


def nights_table(run: Run) -> pa.Table:
    """A row for each night and candidate."""
    columns = ("users", _NDCG, f"recall@{K}", _HIT_RATIO)
    return pa.Table.from_pylist(
        [
            {"candidate": name, "night": number, "start": night.start} | {key: scores.get(key) for key in columns}
            for number, night in enumerate(nights_of(run), 1)
            for name, scores in night.scores.items()
        ]
    )


def _period(period: ScoredPeriod, model: str) -> Period:
    start, end = (datetime.fromisoformat(time) if time else None for time in (period.start, period.end))
    means = {name: mean for name, scores in period.scores.items() if (mean := mean_in(scores, _NDCG))}
    return Period(start, end, means, Lift(**period.lift[model]))


def _labels(standing: Standing) -> dict[str, Cell]:
    notes = BASELINES | dict.fromkeys(standing.systems, SYSTEM)
    return {name: Cell(name, notes.get(name, ""), pen=pen) for name, pen in standing.pens.items()}


def _standings(folder: files.Location, names: list[str], spreads: Entry, seeds: int) -> Standings:
    """A user who is in several periods is still one observation."""
    with (folder / "scores.parquet").open("rb") as file:
        table = pq.read_table(file)
    users, places, counts = np.unique(table["user"].to_numpy(), return_inverse=True, return_counts=True)
    totals = {name: np.bincount(places, table[f"{_NDCG}:{name}"].to_numpy()) for name in names}
    return Standings(
        {name: Estimate.of(users, total, counts).with_seeds(spreads.get(name), seeds) for name, total in totals.items()}
    )
