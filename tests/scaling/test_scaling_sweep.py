import csv
import json
from xml.etree import ElementTree

import pytest

from benchmarks.scaling import __main__ as scaling
from benchmarks.scaling import job_rank
from benchmarks.scaling import output as scaling_output
from benchmarks.scaling.launch import Cluster
from distrib.errors import UserError

DIM, ROWS = 16, 128


@pytest.mark.sharded
def test_the_sweep_measures_real_ranks(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    out = tmp_path / "a sweep's $HOME"
    point = [f"data={dataset.path}", "parallel=sharded", "ranks=[1,2]", f"rows_per_rank={ROWS}", "steps=4", "threads=1"]
    point.append("measure=[steps]")
    scaling.main([f"out={out}", *point, "device=cpu", "method=bpr", f"method.dim={DIM}"])
    with open(out / "scaling.csv") as file:
        one, two = ({key: _number(value) for key, value in row.items()} for row in csv.DictReader(file))
    assert (one["ranks"], two["ranks"]) == (1, 2)
    assert two["efficiency"] == pytest.approx(two["rows_per_second"] / one["rows_per_second"] / 2)
    # The planner may keep so small a table whole, and two thirds of the rows are users.
    assert 0.49 < two["tables_mb"] / one["tables_mb"] < 0.68
    assert one["sent_mb"] == one["exchange_ms"] == 0
    assert all(two[f"{part}_ms"] > 0 for part in ("loading", "lookup", "loss", "update", "exchange"))
    # A rank looks up at most 3 ids a row, and about half are the other's. Each costs an id, a vector and a gradient.
    most = 3 * ROWS / 2 * (8 + 2 * 4 * DIM)
    assert 0.4 * most < two["sent_mb"] * 1e6 < most
    assert f"{two['rows_per_second']:,.0f}" in (out / "scaling.md").read_text()
    for name, title in (("scaling.svg", "Efficiency"), ("step.svg", "exchange")):
        assert title in "".join(ElementTree.parse(out / name).getroot().itertext())
    assert [path.name for path in tmp_path.iterdir()] == [out.name]
    with pytest.raises(UserError, match="overwrite=true"):
        scaling.main([f"out={out}", *point, "device=cpu"])


def test_the_whole_job_is_booked_by_rank_and_phase(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    point = [f"data={dataset.path}", "parallel=auto", "ranks=[2]", "measure=[job]", "train.epochs=1"]
    scaling.main([f"out={tmp_path}/out", *point, "device=cpu", "method=bpr", f"method.dim={DIM}"])
    with open(tmp_path / "out" / "job.csv") as file:
        rows = [{key: _number(value) for key, value in row.items()} for row in csv.DictReader(file)]
    assert [row["rank"] for row in rows] == [0, 1]
    for row in rows:
        phases = [row[f"{phase}_s"] for phase in job_rank.PHASES]
        assert min(phases) > 0 and sum(phases) == pytest.approx(row["cpu_s"]) and 0 < row["transport_s"] < row["cpu_s"]
    assert f"{max(row['cpu_s'] for row in rows):.1f}" in (tmp_path / "out" / "job.md").read_text()


def _number(text):
    try:
        return float(text)
    except ValueError:
        return text


def measured(rate):
    sizes = {"sent": 0, "tables": 1e6, "idle": 3e6, "training": 5e6, "ranking": 9e6, "saving": 6e6}
    parts = dict.fromkeys(("loading", "lookup", "loss", "update", "exchange"), 0.001)
    figures = {"rows_per_second": rate, "step_seconds": 0.004, "collectives": 0}
    return {"device": "CPU", **figures, "part_seconds": parts, "bytes": sizes}


def test_efficiency_compares_like_with_like():
    rates = {("a", "sharded", 2): 100, ("a", "sharded", 8): 300, ("a", "ddp", 1): 500, ("b", "sharded", 8): 70}
    points = [
        dict(zip(("data", "parallel", "ranks"), key, strict=True)) | measured(rate) for key, rate in rates.items()
    ]
    rows = scaling_output.rows_of(points)
    assert [(row["speedup"], row["efficiency"]) for row in rows] == [(1, 1), (3, 0.75), (1, 1), (1, 1)]
    assert (rows[0]["peak_mb"], rows[0]["ranking_mb"], rows[0]["parts_ms"]) == (9, 6, 5)


def test_a_failed_point_does_not_lose_the_others(dataset, tmp_path, monkeypatch):
    def run(cluster, ranks, threads, module, folder):
        with open(f"{folder}/measured.json", "w") as file:
            json.dump(measured(123_456), file)
        return ranks - 1

    monkeypatch.setattr(Cluster, "run", run)
    with pytest.raises(UserError, match="2 ranks failed"):
        scaling.main([f"out={tmp_path}/out", f"data={dataset.path}", "parallel=ddp", "ranks=[1,2]", "measure=[steps]"])
    text = (tmp_path / "out" / "scaling.md").read_text()
    assert "Failed: " in text and text.count("123,456") == 1


def test_ranks_fill_the_fewest_nodes():
    cluster = Cluster(["a", "b", "c"], 8, on_gpus=True)
    assert [cluster.spread(ranks) for ranks in (1, 8, 12, 24)] == [(1, 1), (1, 8), (2, 6), (3, 8)]
    assert Cluster(["a"], 2, on_gpus=False).spread(4) == (1, 4)
    for ranks, message in ((32, "as many GPUs"), (9, "do not divide")):
        with pytest.raises(UserError, match=message):
            cluster.spread(ranks)


@pytest.mark.parametrize(
    "argument, message",
    [
        ("train.batch_size=8", "use rows_per_rank="),
        ("rows_per_rank=100", "multiple of train.group_size"),
        ("method.dimm=8", "did you mean method.dim"),
        ("method=popular", "nothing to train"),
        ("ranks=[0]", "at least 1"),
    ],
)
def test_a_mistake_is_refused_before_any_work(argument, message, tmp_path):
    with pytest.raises(UserError, match=message):
        scaling.main([f"out={tmp_path}/out", "device=cpu", argument])
    assert not list(tmp_path.iterdir())
