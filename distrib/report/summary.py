"""A page's first screen: whether to ship, by how much the model leads, and whether that holds over time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from distrib.report.candidates import BASELINES
from distrib.report.charts import Axis, Chart, Pen, Point, Series
from distrib.report.elements import Figure, counted, listing, signed
from distrib.report.estimates import Mean
from distrib.report.examples import Example
from distrib.report.findings import Findings

# Below this, a model is not worth running in place of a baseline.
SMALLEST_LIFT = 0.05
_SHARE_OF_PERIODS_AHEAD = 0.75
_MOST_NAMES_IN_A_HEADLINE = 3


class Lift(NamedTuple):
    """As `evaluation.lift.lift_of` gives it."""

    baseline: str
    value: float | None
    interval: Sequence[float] | None

    @property
    def is_clearly_above(self) -> bool:
        return self.interval is not None and self.interval[0] > 0

    @property
    def is_clearly_below(self) -> bool:
        return self.interval is not None and self.interval[1] < 0

    @property
    def percent(self) -> str:
        return "–" if self.value is None else signed(self.value, ".1%")

    @property
    def range(self) -> str:
        return " to ".join(signed(end, ".1%") for end in self.interval or ())


class Period(NamedTuple):
    start: datetime | None
    end: datetime | None
    scores: Mapping[str, Mean]  # NDCG
    lift: Lift  # the leader's

    def has_lead(self, leader: str) -> bool:
        return self.scores[leader].value > self.scores[self.lift.baseline].value


@dataclass(frozen=True)
class Standing:
    """How the best model did against the baselines, or against the one system that was named."""

    leader: str
    lift: Lift
    periods: Sequence[Period] | None  # None where the log was not split by time
    hit_ratios: Mapping[str, float]
    pens: Mapping[str, Pen]
    k: int
    tied: Sequence[str] = ()  # the models that cannot be told from the leader
    within_chance: bool = False  # a stricter test than the lift's interval cannot tell it from a baseline
    period_caption: str = ""
    against: str | None = None
    systems: Sequence[str] = ()  # the candidates that are other systems' lists
    findings: Findings = Findings([], 0)


@dataclass(frozen=True)
class Summary:
    is_clear: bool
    headline: str
    reason: str
    lift: Lift | None = None
    hits: str = ""
    chart: Figure | None = None
    basis: str = ""
    examples: Sequence[Example] = ()
    notes: Sequence[str] = field(default_factory=list)
    losses: Sequence[str] = ()
    worth: str = ""

    @property
    def text(self) -> str:
        lines = [f"{self.headline}.", self.reason, *self.losses, self.hits, self.worth, self.basis, *self.notes]
        return "\n".join(filter(None, lines))


def summarize(standing: Standing, basis: str, examples: Sequence[Example] = (), notes: Sequence[str] = ()) -> Summary:
    is_clear, headline, reason = _decide(standing)
    model, baseline = (round(100 * standing.hit_ratios[name], 1) for name in (standing.leader, standing.lift.baseline))
    hits = (
        f"Of every 100 users, {model:g} went on to choose something from {standing.leader}'s list of {standing.k}, "
        f"and {baseline:g} from {standing.lift.baseline}'s."
    )
    leader, findings = standing.leader, standing.findings
    rivals = [
        name for name in standing.pens if name in (*BASELINES, *standing.systems, standing.against) and name != leader
    ]
    if standing.against:
        basis = " ".join([basis, *findings.unserved(leader, standing.against)])
    elif others := [name for name in standing.systems if name != leader]:
        notes = [f"The lift is over the baselines. against={others[0]} gives the verdict against that system.", *notes]
    # A loss that the headline states is not told again.
    losses = [] if standing.lift.is_clearly_below else findings.losses(leader, rivals)
    worth = findings.worth(leader, standing.lift.baseline)
    return Summary(
        is_clear, headline, reason, standing.lift, hits, _by_period(standing), basis, examples, notes, losses, worth
    )


def _decide(standing: Standing) -> tuple[bool, str, str]:
    leader, lift, periods = standing.leader, standing.lift, standing.periods
    baseline = lift.baseline
    if lift.value is None:
        return False, "There is too little to judge by", f"No list of {baseline}'s has a hit, so a lift has no meaning."
    interval = f" (95% interval: {lift.range})" if lift.interval else ""
    finding = (
        f"{leader} scores {lift.percent} against {baseline}{', the best baseline' * (not standing.against)}{interval}."
    )
    if lift.is_clearly_below:
        return (
            False,
            f"{baseline} beats {leader}",
            finding + " The baseline needs no training." * (not standing.against),
        )
    if not lift.is_clearly_above or standing.within_chance:
        return False, f"The data cannot tell whether {leader} beats {baseline}", f"{finding} That could be chance."
    if lift.value < SMALLEST_LIFT:
        return False, f"{leader} gains little over {baseline}", f"{finding} Shipping takes {SMALLEST_LIFT:.0%}."
    if periods is not None:
        if len(periods) < 2:
            return (
                False,
                f"{leader} leads, in one period only",
                f"{finding} `popshift backtest` shows whether it holds.",
            )
        ahead = sum(period.has_lead(leader) for period in periods)
        finding += f" It is ahead in {ahead} of {counted(len(periods), 'period')}"
        if periods[-1].lift.is_clearly_below:
            return False, f"{leader}'s lead has not held", f"{finding}, and clearly behind in the latest."
        if ahead < _SHARE_OF_PERIODS_AHEAD * len(periods):
            return (
                False,
                f"{leader}'s lead does not hold across periods",
                f"{finding}, and shipping takes three in four.",
            )
        finding += "."
    replacing = f" in place of {baseline}" * bool(standing.against)
    if not standing.tied:
        return True, f"Ship {leader}{replacing}", finding
    names = [leader, *standing.tied]
    choice = listing(names, "or") if len(names) <= _MOST_NAMES_IN_A_HEADLINE else f"any of {len(names)} models"
    return True, f"Ship {choice}{replacing}", f"{finding} The data cannot tell it from {listing(standing.tied)}."


def period_labels(periods: Sequence[Period]) -> list[str]:
    """When each began, to the minute where two began on one day."""
    starts = [period.start for period in periods if period.start]
    if len(starts) < len(periods):
        return [str(number + 1) for number in range(len(periods))]
    is_short = len({start.date() for start in starts}) < len(starts)
    return [start.strftime("%Y-%m-%d\n%H:%M" if is_short else "%Y-%m-%d") for start in starts]


def _by_period(standing: Standing) -> Figure | None:
    if not (periods := standing.periods):
        return None
    labels, last = period_labels(periods), len(periods) - 1
    ticks = {float(x): labels[x] for x in (0, last // 2, last)}
    series = [
        Series(name, pen, [Point(x, each.scores[name]) for x, each in enumerate(periods) if name in each.scores])
        for name, pen in standing.pens.items()
    ]
    title = "Start of the period (UTC)" if periods[0].start else "Period"
    x = Axis(title, ticks=ticks, margin=0.1 * len(periods))
    chart = Chart(x, Axis(f"NDCG@{standing.k}: higher is better", from_zero=True), series, dodge=True)
    return Figure("By period", chart, standing.period_caption)
