"""What the scores of runs on one dataset come to."""

import numpy as np

from distrib.evaluation.lift import lift_of, paired_sums
from distrib.evaluation.visit_scores import visits_over_seeds
from distrib.report import statistics
from distrib.report.elements import Section, counted, listing, moment_of
from distrib.report.estimates import Estimate, Standings
from distrib.report.examples import examples_of
from distrib.report.findings import Findings
from distrib.report.measure import Evidence
from distrib.report.summary import Lift, Period, Standing, Summary, summarize
from distrib.report.visits import visits_notes, visits_table


def decide(evidence: Evidence) -> tuple[Summary, Section]:
    scope = evidence.scope
    standings = Standings(
        {
            each.name: Estimate.average([each.splits[split].ndcg[0] for split in scope.deciding])
            for each in evidence.measured
        }
    )
    labels = {each.name: evidence.label(each.name, each.candidate.description) for each in evidence.measured}
    on_main = {each.name: each.splits[scope.main] for each in evidence.measured}
    # These are the runs' own, from metrics.json, so they cannot leave out unserved users.
    serves_all = not any(len(truth.users()) for truth in scope.unserved.values())
    visits = {
        each.name: [visits_over_seeds([run.metrics.get("visits", {}).get(scope.main) for run in each.candidate.runs])]
        for each in evidence.measured
        if serves_all and each.candidate.runs and not each.candidate.baseline
    }
    tables = [
        statistics.standings_table(standings, labels, evidence.metric),
        statistics.parts_table(
            {name: each.metrics for name, each in on_main.items()}, labels, scope.k, f"on {scope.main}"
        ),
        visits_table(visits, labels),
    ]
    basis, notes, standing = _basis(evidence, standings), _notes(evidence, standings), _standing(evidence, standings)
    if standing is None:
        headline = f"There is nothing to compare {standings.leader} with"
        summary = Summary(False, headline, "Add a trained run to runs=.", basis=basis, notes=notes)
    else:
        lists = {name: on_main[name].examples for name in (standing.leader, standing.lift.baseline)}
        notes = visits_notes(visits, standing.leader) + notes
        summary = summarize(standing, basis, examples_of(scope.truths[scope.main], scope.example_users, lists), notes)
    return summary, statistics.statistics(
        standing, [*tables, standing.findings.value_table(labels) if standing else None]
    )


def _standing(evidence: Evidence, standings: Standings) -> Standing | None:
    scope, by_name = evidence.scope, evidence.by_name
    baselines = [name for name in standings.order if by_name[name].candidate.baseline]
    rivals = [scope.against] if scope.against else baselines
    models = [name for name in standings.order if name not in (*baselines, *rivals)]
    if not models:
        return None
    contenders = standings.among([*models, *rivals]).contenders

    def lift(values: dict[str, np.ndarray]) -> Lift:
        return Lift(**lift_of(paired_sums(values[models[0]], {name: values[name] for name in rivals})))

    periods = None
    if scope.stretches is not None:
        periods = []
        for start, end, places in scope.stretches:
            values = {name: each.splits[scope.main].ndcg[0].values[places] for name, each in by_name.items()}
            means = {name: Estimate.of(places, each).mean() for name, each in values.items()}
            periods.append(Period(moment_of(start), moment_of(end), means, lift(values)))
    return Standing(
        leader=models[0],
        lift=lift({name: estimate.values for name, estimate in standings.estimates.items()}),
        periods=periods,
        hit_ratios={
            name: float(np.mean([each.splits[split].metrics[f"hit_ratio@{scope.k}"] for split in scope.deciding]))
            for name, each in by_name.items()
        },
        pens=evidence.pens,
        k=scope.k,
        tied=[name for name in contenders[1:] if name in models],
        within_chance=any(name in rivals for name in contenders),
        period_caption=f"Users go by the time of their first row in {scope.main}. All lists are as of its start.",
        against=scope.against,
        systems=[name for name, each in by_name.items() if each.candidate.file],
        findings=Findings(
            [{name: each.splits[split].metrics for name, each in by_name.items()} for split in scope.deciding],
            scope.k,
            scope.value,
        ),
    )


def _basis(evidence: Evidence, standings: Standings) -> str:
    scope, users = evidence.scope, counted(len(standings.estimates[standings.leader].users), "user")
    splits = f"the {scope.main} split" if len(scope.deciding) == 1 else f"the mean of {listing(scope.deciding)}"
    caveat = (
        "Runs stop early and are tuned on that split, which flatters them; no test row was used."
        if scope.main == "valid"
        else "No scored model saw those rows. To keep them out of your tuning too, use split=valid."
    )
    return f"This rests on {evidence.metric} on {splits}, over {users}. {caveat}"


def _notes(evidence: Evidence, standings: Standings) -> list[str]:
    scope = evidence.scope
    notes = [
        f"{run.path.name} is of format 1, whose test was scored a whole period stale, so no test figure is ranked. "
        "Train it again for a fresh test."
        for run in scope.stale
    ]
    for split in scope.truths:
        there = Standings({each.name: each.splits[split].ndcg[0] for each in evidence.measured if split in each.splits})
        if standings.leader in there.gaps and there.gaps[standings.leader].is_clear:
            notes.append(f"The splits disagree: on {split}, {there.leader} beats {standings.leader}.")
    for split, users in scope.users.items():
        if len(users) < (total := len(scope.truths[split].users())):
            notes.append(f"{split} is scored on a fixed sample of {len(users):,} of its {total:,} users.")
    users = scope.users[scope.main]
    if new := int((users >= scope.learnt.num_users).sum()):
        notes.append(
            f"{new:,} of the {counted(len(users), 'user')} scored on {scope.main} are new, and share one list."
        )
    return notes + [f"{each.name}: {' '.join(each.faults)}" for each in evidence.measured if each.faults]
