"""The whole job at one point of the sweep: `train` from a dataset to its finished run, at one batch size for all."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from benchmarks.scaling.large import bytes_in
from benchmarks.scaling.launch import Cluster
from benchmarks.scaling.output import POINT, Row, line_of, markdown, write_csv
from distrib import files

_WHOLE = [
    ("wall_s", "Wall s", ",.1f"),
    ("cpu_s", "CPU s", ",.1f"),
    ("gain", "Times less CPU", ".2f"),
    ("gain_between_steps", "Without the steps", ".2f"),
    ("anonymous_mb", "Own MB", ",.0f"),
    ("shared_mb", "Shared MB", ",.0f"),
    ("disk_mb", "Run MB", ",.0f"),
]


def measure(cluster: Cluster, ranks: int, threads: int, train: list[str], folder: Path) -> list[Row] | None:
    """Each rank's figures."""
    files.write_json(folder / "job.json", {"train": train})
    failed = cluster.run(ranks, threads, "benchmarks.scaling.job_rank", str(folder))
    shared = {"disk_mb": bytes_in(folder / "run") / 1e6}
    rows = (
        [] if failed else [{"rank": rank} | files.read_json(folder / f"{rank}.json") | shared for rank in range(ranks)]
    )
    shutil.rmtree(folder)
    return rows or None


def summary(points: Sequence[list[Row]]) -> list[Row]:
    """For each point, its busiest rank's times and its largest one's memory, against the point of fewest ranks."""
    rows = []
    for ranks in points:
        largest = {key: max(each[key] for each in ranks) for key in ("anonymous_mb", "shared_mb")}
        between = max(each["cpu_s"] - each["steps_s"] for each in ranks)
        rows.append(max(ranks, key=lambda each: each["cpu_s"]) | largest | {"between_steps_s": between})
    for row in rows:
        base = min((other for other in rows if line_of(other) == line_of(row)), key=lambda other: other["ranks"])
        row["gain"] = base["cpu_s"] / row["cpu_s"]
        row["gain_between_steps"] = base["between_steps_s"] / row["between_steps_s"]
    return rows


def write(folder: Path, points: Sequence[list[Row]]) -> str:
    """Returns the Markdown."""
    every = [row for ranks in points for row in ranks]
    write_csv(folder / "job.csv", every)
    names = [key for key in every[0] if key.endswith("_s") and key not in ("cpu_s", "wall_s")]
    phases = [("rank", "Rank", ""), *((key, key.removesuffix("_s").capitalize(), ",.1f") for key in names)]
    text = (
        "The whole job. CPU time is the busiest rank's, and memory the largest rank's.\n\n"
        f"{markdown(summary(points), POINT + _WHOLE)}\n\n"
        "CPU seconds of each rank by phase. The transport's are also part of the phases'.\n\n"
        f"{markdown(every, [*POINT, *phases, ('cpu_s', 'All', ',.1f')])}"
    )
    (folder / "job.md").write_text(f"{text}\n", encoding="utf-8")
    return text
