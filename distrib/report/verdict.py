"""Which candidate to ship, or that the data cannot tell."""

from typing import NamedTuple

from distrib.report.estimates import Estimate, Standings
from distrib.report.parts import Bar, Cell, Evidence, Table, counted, listing, mean_cell, p_value, signed

_MOST_NAMES_IN_A_HEADLINE = 3


class Verdict(NamedTuple):
    is_clear: bool
    headline: str
    reason: str
    basis: str
    table: Table
    notes: list[str]


def decide(evidence: Evidence) -> Verdict:
    scope = evidence.scope
    standings = Standings(
        {
            each.name: Estimate.average([each.splits[split].ndcg[0] for split in scope.deciding])
            for each in evidence.measured
        }
    )
    headline, reason = _finding(evidence, standings)
    is_clear = len(standings.contenders) == 1 and len(standings.order) > 1
    notes = _notes(evidence, standings)
    return Verdict(is_clear, headline, reason, _basis(evidence, standings), _table(evidence, standings), notes)


def _finding(evidence: Evidence, standings: Standings) -> tuple[str, str]:
    leader, contenders, metric = standings.leader, standings.contenders, evidence.metric
    best = standings.estimates[leader].value
    if not standings.gaps:
        return f"There is nothing to compare {leader} with", f"Its {metric} is {best:.4f}. Add a trained run to runs=."
    popular = next(each.name for each in evidence.measured if each.candidate.is_popular)
    rival = contenders[1] if len(contenders) > 1 else standings.order[1]
    figures = (
        f"{best:.4f} against {standings.estimates[rival].value:.4f} for {rival} ({p_value(standings.gaps[rival])})"
    )
    if len(contenders) == 1:
        reason = f"It beats every other candidate by more than chance. Its {metric} is {figures}."
        if leader == popular:
            reason += " It needs no training: method=popular serves it."
        return f"Ship {'the system behind ' if evidence.by_name[leader].candidate.file else ''}{leader}", reason
    reason = f"No candidate has a higher {metric} than {leader}, but its lead could be chance: {figures}."
    if beaten := [name for name in standings.order if name not in contenders]:
        reason += f" It does beat {listing(beaten)}."
    if popular in contenders:
        reason += f" Nothing here is shown to beat {popular}, which needs no training."
    if len(contenders) > _MOST_NAMES_IN_A_HEADLINE:
        return f"The data cannot tell which of {len(contenders)} candidates is best", reason
    return f"The data cannot tell whether {listing(contenders, 'or')} is best", reason


def _basis(evidence: Evidence, standings: Standings) -> str:
    scope, users = evidence.scope, counted(len(standings.estimates[standings.leader].users), "user")
    splits = f"the {scope.main} split" if len(scope.deciding) == 1 else f"the mean of {listing(scope.deciding)}"
    caveat = (
        "Runs stop early and are tuned on that split, which flatters them; no test row was used."
        if scope.main == "valid"
        else "The scored fits never saw those rows. To keep them out of your tuning too, use split=valid."
    )
    return f"This rests on {evidence.metric} on {splits}, over {users}. {caveat}"


def _table(evidence: Evidence, standings: Standings) -> Table:
    means = {name: standings.estimates[name].mean() for name in standings.order}
    width = max(mean.ends[1] for mean in means.values()) or 1
    rows = []
    for name, mean in means.items():
        low, high, value = (each / width * 100 for each in (*mean.ends, mean.value))
        bar = Bar(low, value, high, evidence.pens[name].color)
        tested = [Cell(""), Cell("highest", strong=True)]
        if gap := standings.gaps.get(name):
            tested = [
                Cell(signed(gap.difference.value), mean_cell(gap.difference).note),
                Cell("worse" if gap.is_clear else "cannot tell", p_value(gap)),
            ]
        label = evidence.label(name, evidence.by_name[name].candidate.description)
        rows.append([label, Cell("", bar=bar), mean_cell(mean), *tested])
    caption = (
        "± is a 95% interval over users. Gaps are tested in pairs, user by user, so they can be clear where the "
        f"candidates' own intervals overlap. Their intervals and p-values are corrected for "
        f"{counted(standings.comparisons, 'comparison')} (Bonferroni). They do not cover the luck of a training seed."
    )
    return Table("", ["", "", evidence.metric, "Gap", "Test"], rows, caption)


def _notes(evidence: Evidence, standings: Standings) -> list[str]:
    scope, notes = evidence.scope, []
    for split in scope.truths:
        there = Standings({each.name: each.splits[split].ndcg[0] for each in evidence.measured if split in each.splits})
        if standings.leader in there.gaps and there.gaps[standings.leader].is_clear:
            notes.append(f"The splits disagree: on {split}, {there.leader} beats {standings.leader}.")
    for split, users in scope.users.items():
        if len(users) < (total := len(scope.truths[split].users())):
            notes.append(f"{split} is scored on a fixed sample of {len(users):,} of its {total:,} users (max_users=).")
    users = scope.users[scope.main]
    if cold := int((users >= scope.history.num_users).sum()):
        notes.append(
            f"{cold:,} of the {counted(len(users), 'user')} scored on {scope.main} have no training row. "
            "A run gives them all one ranking, which for most methods is popular's."
        )
    return notes + [f"{each.name}: {' '.join(each.faults)}" for each in evidence.measured if each.faults]
