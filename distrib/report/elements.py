"""What the page is made of. Every string here is plain text; the template escapes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from distrib.evaluation.baselines import POPULAR
from distrib.report import charts
from distrib.report.charts import Chart, Pen
from distrib.report.estimates import Comparison, Mean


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
class Grid:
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
    blocks: Sequence[Figure | Grid]


def pens_of(baselines: Mapping[str, str | None]) -> dict[str, Pen]:
    """For candidates by name, each with the baseline that it is, if any. Baselines are grey."""
    return {
        name: charts.pen(number) if baseline is None else charts.GREY if baseline == POPULAR else charts.BROWN
        for number, (name, baseline) in enumerate(baselines.items())
    }


def mean_cell(mean: Mean | None, digits: int = 4) -> Cell:
    if mean is None:
        return Cell("–")
    reach, ends = mean.reach or 0, mean.ends
    is_cut = ends != (mean.value - reach, mean.value + reach)
    interval = " to ".join(f"{end:,.{digits}f}" for end in ends) if is_cut else f"± {reach:,.{digits}f}"
    return Cell(f"{mean.value:,.{digits}f}", "" if mean.reach is None else interval)


def signed(value: float, form: str = ".4f") -> str:
    return f"{value:+{form}}".replace("-", "−") if value else "0"


def p_value(comparison: Comparison) -> str:
    return "p < 0.001" if comparison.p < 0.001 else f"p = {comparison.p:.3f}"


def listing(names: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def moment_of(time: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=int(time) // 1000)
