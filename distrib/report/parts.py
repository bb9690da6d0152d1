"""What the page is made of. Every string here is plain text; the template escapes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distrib.report import charts
from distrib.report.charts import Chart, Pen
from distrib.report.estimates import Comparison, Mean
from distrib.report.measure import Measured, Scope


class Bar(NamedTuple):
    """An interval, in percent of its cell's width."""

    low: float
    value: float
    high: float
    color: str


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""  # in small print, below
    strong: bool = False
    pen: Pen | None = None
    shade: float = 0.0  # from 0 to 1
    bar: Bar | None = None


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    size: str = "wide"  # or "half", or "small"


@dataclass(frozen=True)
class Figure:
    title: str
    chart: Chart
    caption: str = ""
    size: str = "half"


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    lead: str
    blocks: Sequence[Figure | Table]


class Evidence:
    """Everything that was measured, and the pen that each candidate keeps throughout the page."""

    def __init__(self, scope: Scope, measured: list[Measured]) -> None:
        self.scope, self.measured = scope, measured
        self.by_name = {each.name: each for each in measured}
        self.pens = {
            each.name: charts.GREY if each.candidate.is_popular else charts.pen(number)
            for number, each in enumerate(measured)
        }
        self.metric = f"NDCG@{scope.k}"

    def label(self, name: str, note: str = "") -> Cell:
        return Cell(name, note, pen=self.pens[name])


def mean_cell(mean: Mean | None, digits: int = 4) -> Cell:
    if mean is None:
        return Cell("–")
    return Cell(f"{mean.value:,.{digits}f}", "" if mean.reach is None else f"± {mean.reach:,.{digits}f}")


def signed(value: float, form: str = ".4f") -> str:
    return f"{value:+{form}}".replace("-", "−") if value else "0"


def p_value(comparison: Comparison) -> str:
    return "p < 0.001" if comparison.p < 0.001 else f"p = {comparison.p:.3f}"


def listing(names: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
