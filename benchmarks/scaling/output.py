"""The scaling test's tables and plot."""

import csv
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from distrib.report import charts
from distrib.report.charts import Axis, Chart, Series

Row = dict[str, Any]

# By title: each column's key, heading and format.
_SPEED = [
    ("rows_per_second", "Rows/s", ",.0f"),
    ("speedup", "Speed-up", ".2f"),
    ("efficiency", "Efficiency", ".0%"),
    ("peak_mb", "Peak MB", ",.0f"),
    ("sent_mb", "MB sent a step", ".2f"),
    ("collectives", "Collectives a step", ".0f"),
]
_PARTS = ("loading", "lookup", "loss", "update", "exchange")
_MEMORY = ("tables", "idle", "training", "ranking", "saving")
_TABLES = {
    "Speed. Memory and bytes are the largest rank's": _SPEED,
    "Milliseconds a step. The parts are timed in a later pass without overlap, and are means over ranks": [
        ("step_ms", "Step", ".2f"),
        *((f"{part}_ms", part.capitalize(), ".2f") for part in _PARTS),
        ("parts_ms", "Sum of parts", ".2f"),
    ],
    "MB on the largest rank. The last three are peaks above the idle process": [
        (f"{name}_mb", name.capitalize(), ",.0f") for name in _MEMORY
    ],
}
POINT = [("data", "Data", ""), ("parallel", "Placement", ""), ("ranks", "Ranks", "")]


def rows_of(points: Sequence[dict[str, Any]]) -> list[Row]:
    """A speed-up is over the fewest ranks with the same data and placement."""
    rows = []
    for point in points:
        alike = [other for other in points if line_of(other) == line_of(point)]
        base, sizes = min(alike, key=lambda other: other["ranks"]), point["bytes"]
        speedup = point["rows_per_second"] / base["rows_per_second"]
        peaks = {name: sizes[name] for name in ("training", "ranking", "saving")}
        megabytes = sizes | {name: peak - sizes["idle"] for name, peak in peaks.items()} | {"peak": max(peaks.values())}
        parts = point["part_seconds"]
        seconds = {"step": point["step_seconds"], **parts, "parts": sum(parts.values())}
        rows.append(
            {key: value for key, value in point.items() if key not in ("bytes", "part_seconds", "step_seconds")}
            | {"speedup": speedup, "efficiency": speedup * base["ranks"] / point["ranks"]}
            | {f"{name}_ms": value * 1e3 for name, value in seconds.items()}
            | {f"{name}_mb": size / 1e6 for name, size in megabytes.items()}
        )
    return rows


def write(folder: Path, rows: Sequence[Row], caption: str) -> str:
    """Returns the Markdown."""
    write_csv(folder / "scaling.csv", rows)
    (folder / "scaling.svg").write_text(charts.standalone(_overview(rows), caption), encoding="utf-8")
    (folder / "step.svg").write_text(charts.standalone(_splits(rows), caption), encoding="utf-8")
    tables = [f"{title}.\n\n{markdown(rows, POINT + columns)}" for title, columns in _TABLES.items()]
    text = "\n\n".join([caption, *tables])
    plots = "![Scaling](scaling.svg)\n\n![The step's parts](step.svg)"
    (folder / "scaling.md").write_text(f"{text}\n\n{plots}\n", encoding="utf-8")
    return text


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def line_of(row: Row) -> str:
    return f"{row['parallel']}, {row['data']}"


def _lines(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {line_of(row): [other for other in rows if line_of(other) == line_of(row)] for row in rows}


def markdown(rows: Sequence[Row], columns: Sequence[tuple[str, str, str]]) -> str:
    lines = [[heading for _, heading, _ in columns]]
    lines += [[format(row[key], form) for key, _, form in columns] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join(f"| {' | '.join(map(str.rjust, line, widths))} |" for line in lines)


def _chart(title: str, curves: dict[str, tuple[list[Row], str]], spell: Callable[[float], str] = charts.plain) -> Chart:
    """Each curve is some rows and the key to draw."""
    series = []
    ticks: dict[float, str] = {}
    for number, (name, (rows, key)) in enumerate(curves.items()):
        places = {math.log2(row["ranks"]): str(row["ranks"]) for row in rows}
        series.append(Series(name, charts.pen(number), charts.points_of(places, [row[key] for row in rows])))
        ticks |= places
    return Chart(Axis("Ranks", ticks=ticks), Axis(title, spell, from_zero=True), series)


def _overview(rows: Sequence[Row]) -> list[Chart]:
    panels: list[tuple[str, str, Callable[[float], str]]] = [
        ("Million rows/s", "rows_per_second", lambda rate: charts.plain(rate / 1e6)),
        ("Efficiency", "efficiency", charts.percent),
        ("Peak GB on a rank", "peak_mb", lambda size: charts.plain(size / 1e3)),
        ("MB sent by a rank in a step", "sent_mb", charts.plain),
    ]
    lines = _lines(rows)
    return [_chart(title, {name: (line, key) for name, line in lines.items()}, spell) for title, key, spell in panels]


def _splits(rows: Sequence[Row]) -> list[Chart]:
    return [
        _chart(f"Milliseconds a step: {name}", {part: (line, f"{part}_ms") for part in _PARTS})
        for name, line in _lines(rows).items()
    ]
