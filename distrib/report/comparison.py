"""The report on runs and lists that share a dataset. All ranks measure together."""

from collections.abc import Sequence

import pyarrow as pa

from distrib import console
from distrib.errors import UserError
from distrib.evaluation.periods import spread_of
from distrib.parallel.world import World
from distrib.report import charts, log_sections, measure, model_sections
from distrib.report.candidates import Candidate
from distrib.report.measure import Evidence
from distrib.report.page import Page
from distrib.report.scope import Scope
from distrib.report.verdict import decide

_SECTIONS = (
    model_sections.shift,
    model_sections.dial,
    model_sections.reach,
    model_sections.training,
    log_sections.movement,
    log_sections.papers,
)


def gather_evidence(candidates: list[Candidate], scope: Scope, dials: Sequence[float], world: World) -> Evidence:
    measured = {}
    with console.progress("Scoring", len(candidates), "candidate") as bar:
        # Files go first, so that a bad one is refused before the long work.
        for candidate in sorted(candidates, key=lambda each: each.file is None):
            measured[candidate.name] = measure.measure(candidate, scope, dials, world)
            bar.update()
    return Evidence(scope, [measured[candidate.name] for candidate in candidates])


def comparison_page(evidence: Evidence) -> Page:
    summary, statistics = decide(evidence)
    sections = [statistics, *filter(None, (build(evidence) for build in _SECTIONS))]
    return Page("report", summary, sections, evidence.scope.dataset)


def scores_table(evidence: Evidence) -> pa.Table:
    """A row for each candidate and split: each metric's mean over the seeds, and its standard deviation."""
    keys = [f"{name}@{evidence.scope.k}" for name in ("ndcg", "recall", "precision", "hit_ratio", "coverage")]
    rows = []
    for each in evidence.measured:
        for split, scores in each.splits.items():
            row = {"candidate": each.name, "split": split, "seeds": len(each.seeds), "users": scores.metrics["users"]}
            for key in keys:
                values = [seed[split].metrics[key] for seed in each.seeds]
                row |= {key: scores.metrics[key], f"{key}_spread": spread_of(values)}
            rows.append(row)
    return pa.Table.from_pylist(rows)


def dial_plot(candidates: list[Candidate], scope: Scope, dials: Sequence[float], world: World) -> str:
    trained = [each for each in candidates if each.runs and not each.baseline]
    if not trained or any(each.file for each in candidates):
        raise UserError("only a trained run has a dial to plot; for the rest, write an .html page")
    evidence = Evidence(scope, [measure.measure_dial(each, scope, dials, world) for each in trained])
    return charts.standalone(model_sections.dial_charts(evidence), model_sections.dial_basis(evidence))
