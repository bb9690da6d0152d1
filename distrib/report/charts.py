"""Line charts as SVG. They are drawn at a phone's width, so their text stays legible when they scale."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from markupsafe import Markup

from distrib.report.estimates import Mean

WIDTH, HEIGHT = 400, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, WIDTH - 12, 30, HEIGHT - 50
_INSET = 18
_COLORS = ("#2f74d0", "#e06c1b", "#1b9e77", "#c8489b", "#8461d8", "#b8920a", "#17a2c0", "#d1453b")
# Drawn around (0, 0). Shapes tell series apart where colours cannot.
_MARKERS = (
    "m-3.2 0a3.2 3.2 0 1 0 6.4 0a3.2 3.2 0 1 0-6.4 0",
    "m-2.9-2.9h5.8v5.8h-5.8z",
    "m0-4l4 4-4 4-4-4z",
)
_NOT_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class Pen(NamedTuple):
    color: str
    marker: str = _MARKERS[0]


GREY, BROWN = Pen("#868e99"), Pen("#96775a", _MARKERS[1])


def pen(number: int) -> Pen:
    return Pen(_COLORS[number % len(_COLORS)], _MARKERS[number % len(_MARKERS)])


class Point(NamedTuple):
    x: float
    y: Mean
    label: str = ""
    ringed: bool = False


def points_of(xs: Iterable[float], ys: Iterable[float | Mean]) -> list[Point]:
    return [Point(x, y if isinstance(y, Mean) else Mean(y, None)) for x, y in zip(xs, ys, strict=True)]


class Series(NamedTuple):
    name: str
    pen: Pen
    points: list[Point]
    markers: bool = True


def plain(value: float) -> str:
    return f"{value:,.6g}".replace("-", "−")


def percent(value: float) -> str:
    return f"{value * 100:.4g}%"


@dataclass(frozen=True)
class Axis:
    title: str
    spell: Callable[[float], str] = plain
    ticks: dict[float, str] | None = None  # by default, round numbers; a label may have two lines
    from_zero: bool = False
    whole: bool = False
    margin: float = 0.0  # beyond the first and last tick, so that wide labels stay inside


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: list[Series]
    # Sets the series a little apart, so that their intervals do not hide each other.
    dodge: bool = False

    def svg(self) -> Markup:
        root = _element(None, "svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=self._summary)
        self.draw(root)
        return _markup(root)

    @property
    def _summary(self) -> str:
        return f"{self.y.title}, by {self.x.title}"

    def draw(self, parent: Element, **attributes: str) -> None:
        group = _element(parent, "g", font_size=12, fill="currentColor", **attributes)
        points = [point for series in self.series for point in series.points]
        ends = [end for point in points for end in point.y.ends]
        # Labels sit above their points, and need room there.
        ends += [point.y.value * 1.1 for point in points if point.label]
        x_ticks, x_of = _scale(self.x, [point.x for point in points], _LEFT + _INSET, _RIGHT - _INSET, widen=False)
        y_ticks, y_of = _scale(self.y, ends, _BOTTOM, _TOP, widen=True)
        _element(group, "text", self.y.title, x=0, y=13, opacity=0.7)
        baseline = HEIGHT - (2 if any("\n" in text for text in x_ticks.values()) else 10)
        _element(group, "text", self.x.title, x=(_LEFT + _RIGHT) / 2, y=baseline, text_anchor="middle", opacity=0.7)
        grid = "".join(f"M{_LEFT} {y_of(tick):.1f}H{_RIGHT}" for tick in y_ticks)
        grid += "".join(f"M{x_of(tick):.1f} {_BOTTOM}v4" for tick in x_ticks)
        _element(group, "path", d=grid, stroke="currentColor", opacity=0.16)
        labels = _element(group, "g", opacity=0.7, text_anchor="middle")
        for tick, text in y_ticks.items():
            _element(labels, "text", text, x=_LEFT - 6, y=y_of(tick) + 4, text_anchor="end")
        for tick, text in x_ticks.items():
            for line, part in enumerate(text.split("\n")):
                _element(labels, "text", part, x=x_of(tick), y=_BOTTOM + 17 + 13 * line)
        step = min(6, 2 * (_INSET - 4) / len(self.series)) if self.dodge else 0
        taken: list[tuple[float, float]] = []
        for number, series in enumerate(self.series):
            offset = step * (number - (len(self.series) - 1) / 2)
            _draw_series(group, series, [x_of(point.x) + offset for point in series.points], y_of, taken)


def _draw_series(
    parent: Element, series: Series, xs: list[float], y_of: Callable[[float], float], taken: list[tuple[float, float]]
) -> None:
    """`taken` holds the places of the labels so far; one that would overlap them is left out."""
    group = _element(parent, "g", stroke=series.pen.color, fill="none")
    _element(group, "title", series.name)
    placed = [(x, y_of(point.y.value), point) for x, point in zip(xs, series.points, strict=True)]
    whiskers = [
        f"M{x:.1f} {y_of(point.y.ends[0]):.1f}V{y_of(point.y.ends[1]):.1f}" for x, _, point in placed if point.y.reach
    ]
    _element(group, "path", d="".join(whiskers), stroke_width=1.5, opacity=0.45)
    _line(group, series.pen, "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y, _ in placed))
    if series.markers or len(placed) == 1:
        shapes = "".join(f"M{x:.1f} {y:.1f}{series.pen.marker}" for x, y, _ in placed)
        _element(group, "path", d=shapes, fill=series.pen.color, stroke="none")
    for x, y, point in sorted(placed, key=lambda each: not each[2].ringed):
        if point.ringed:
            _element(group, "circle", cx=x, cy=y, r=6.5, stroke_width=1.5)
        if point.label and all(abs(x - left) > 28 or abs(y - top) > 13 for left, top in taken):
            taken.append((x, y))
            color = series.pen.color
            _element(group, "text", point.label, x=x, y=y - 10, text_anchor="middle", stroke="none", fill=color)


def _line(parent: Element, pen: Pen, path: str) -> None:
    _element(parent, "path", d=path, stroke=pen.color, fill="none", stroke_width=2, stroke_linejoin="round")


def _scale(
    axis: Axis, values: list[float], start: float, stop: float, widen: bool
) -> tuple[dict[float, str], Callable[[float], float]]:
    """The ticks, and the position of a value. With `widen` the axis begins and ends on a tick."""
    values = [*values, *(axis.ticks or ()), *[0.0] * axis.from_zero]
    low, high = min(values) - axis.margin, max(values) + axis.margin
    if high - low <= 1e-9 * abs(high):
        low, high = low - (abs(low) / 2 if low else 0), high + (abs(high) / 2 or 1)
    ticks = axis.ticks
    if ticks is None:
        rough = max((high - low) / 6, axis.whole)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        if widen:
            low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
        multiples = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
        ticks = {multiple * step: axis.spell(multiple * step) for multiple in multiples}
    return ticks, lambda value: start + (value - low) / (high - low) * (stop - start)


def swatch(pen: Pen) -> Markup:
    root = _element(None, "svg", viewBox="0 0 26 12", width=26, height=12, aria_hidden="true")
    _draw_swatch(root, pen, 0, 6)
    return _markup(root)


def _draw_swatch(parent: Element, pen: Pen, x: float, y: float) -> None:
    _line(parent, pen, f"M{x} {y}h26")
    _element(parent, "path", d=f"M{x + 13} {y}{pen.marker}", fill=pen.color)


def standalone(charts: Sequence[Chart], caption: str) -> str:
    """A file with the charts side by side, each over its legend, on white."""
    margin, line = 16, 18
    lines = textwrap.wrap(caption, 66 * len(charts))
    caption_top = margin + HEIGHT + line * (max(len(chart.series) for chart in charts) + 1.5)
    width, height = len(charts) * (WIDTH + 2 * margin), round(caption_top + line * len(lines))
    root = _element(None, "svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}", width=width)
    root.attrib |= {"height": str(height), "color": "#1c2330", "font-family": "sans-serif", "font-size": "12"}
    _element(root, "title", caption)
    _element(root, "rect", width=width, height=height, rx=8, fill="#fff")
    for number, chart in enumerate(charts):
        left = margin + number * (WIDTH + 2 * margin)
        chart.draw(root, transform=f"translate({left} {margin})")
        for row, series in enumerate(chart.series, 1):
            y = margin + HEIGHT + line * row
            _draw_swatch(root, series.pen, left + _LEFT, y - 4)
            name = series.name if len(series.name) <= 48 else f"…{series.name[-47:]}"
            _element(root, "text", name, x=left + _LEFT + 34, y=y, fill="currentColor")
    for row, text in enumerate(lines):
        _element(root, "text", text, x=margin, y=caption_top + line * row, fill="#5b6472")
    return f"{_markup(root)}\n"


def _element(parent: Element | None, tag: str, text: str | None = None, **attributes: str | float) -> Element:
    spelled = {
        name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 2):g}"
        for name, value in attributes.items()
    }
    element = Element(tag, spelled) if parent is None else SubElement(parent, tag, spelled)
    element.text = text and _NOT_XML.sub("\ufffd", text)
    return element


def _markup(root: Element) -> Markup:
    return Markup(tostring(root, encoding="unicode"))
