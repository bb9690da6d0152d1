import csv
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from scipy import stats
from support import small_log, train

from benchmarks.tables.catalogue import TABLES
from benchmarks.tables.command import dispatch
from distrib.commands.train_options import train_options
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.errors import UserError
from distrib.options import flatten

BUDGET = ["trials=2", "train.epochs=2", "train.batch_size=2048"]
WORK = [*BUDGET, "seeds=2", "device=cpu", "methods=[tide,popular]", "backbones=[mf]"]


def tables(*arguments):
    dispatch([str(argument) for argument in arguments])


def given_split(folder, log):
    table = pq.read_table(log)
    for name, start, length in (("train", 0, 6000), ("valid", 6000, 1000), ("test", 7000, 2000)):
        pq.write_table(table.slice(start, length), folder / f"{name}.parquet")
    return folder


def records(folder, kind):
    found = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return [record for record in found if record["kind"] == kind]


def rows(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def data(log, tmp_path_factory):
    folder = given_split(tmp_path_factory.mktemp("given"), log)
    return prepare(PrepareOptions(input=str(folder), out=str(tmp_path_factory.mktemp("prepared")), split="given")).path


@pytest.fixture(scope="module")
def done(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("tables")
    tables("ablations", f"ciao={data}", f"out={out}", *WORK)
    tables("ciao", f"out={out}", *WORK)
    return out


@pytest.fixture
def out(done, tmp_path):
    """Another machine's folder, with nothing but the results file."""
    shutil.copy(done / "results.jsonl", tmp_path)
    return tmp_path


def test_a_cell_is_the_mean_of_what_its_options_train(done, data, tmp_path):
    table = {(row["mode"], row["metric"]): row for row in rows(done / "ciao.csv") if row["method"] == "tide"}
    options = table["full", "recall@20"]["options"].split()
    best = max(records(done, "trial"), key=lambda trial: trial["score"])
    assert {f"{key}={value}" for key, value in best["values"].items()} <= set(options)
    runs = [train(data, tmp_path / str(seed), "method=tide", f"seed={seed}", *options).metrics for seed in (0, 1)]
    for mode in ("full", "int", "e"):
        values, row = [run["modes"][mode]["test"]["recall@20"] for run in runs], table[mode, "recall@20"]
        assert float(row["mean"]) == pytest.approx(np.mean(values), abs=1e-6)
        assert float(row["seed_interval"]) == pytest.approx(stats.t.ppf(0.975, 1) * stats.sem(values), abs=1e-6)
    tau = np.mean([run["traits"]["quality_kendall_tau"] for run in runs])
    assert float(table["full", "quality_kendall_tau"]["mean"]) == pytest.approx(tau, abs=1e-6)
    assert (table["full", "recall@20"]["published"], table["int", "recall@20"]["published"]) == ("0.0244", "")
    assert table["int", "preference_precision@3"]["published"] == "0.5795"


def test_ablations_share_the_whole_methods_trials(done):
    assert [trial["number"] for trial in records(done, "trial")] == [0, 1]
    runs = records(done, "run")
    assert len(runs) == 8 and {run["values"].get("method.ablation") for run in runs} == {None, "noq", "noc", "fixq"}
    assert len({run["values"]["method.rate"] for run in runs}) == 1
    assert {path.suffix for path in done.iterdir()} == {".jsonl", ".md", ".csv"}


def test_it_resumes_from_a_file_that_was_cut_off(done, data, out):
    lines = (done / "results.jsonl").read_text().splitlines(keepends=True)
    (out / "results.jsonl").write_text("".join(lines[:2]) + lines[2][:50])
    tables("ciao", f"out={out}", *WORK)
    assert "MF, 1 of 2 trials: tide" in (out / "ciao.md").read_text()
    tables("ciao", f"data={data}", f"out={out}", *WORK)
    assert len((out / "results.jsonl").read_text().splitlines()) == 7
    found, expected = (
        [(row["mode"], row["metric"], row["mean"]) for row in rows(each / "ciao.csv") if row["method"] == "tide"]
        for each in (out, done)
    )
    assert found == expected and "| popular |" in (out / "ciao.md").read_text()


def test_out_of_time_it_names_what_is_missing(done, data, out):
    tables("ciao", f"data={data}", f"out={out}", *WORK, "seeds=3", "seconds=0.001")
    text = (out / "ciao.md").read_text()
    assert "| 2 of 3 |" in text and "MF, 2 of 3 seeds: tide" in text and "not the expected Ciao" in text
    assert records(out, "run") == records(done, "run")


def test_records_of_another_budget_are_not_shown(out, capsys):
    tables("ciao", f"out={out}", *WORK, "train.epochs=3")
    assert rows(out / "ciao.csv") == []
    assert "made with train.batch_size=2048 train.epochs=2" in capsys.readouterr().out


def test_other_data_is_refused(out, tmp_path_factory):
    other = given_split(tmp_path_factory.mktemp("other"), small_log(out / "log.parquet", seed=1))
    with pytest.raises(UserError, match="fingerprint"):
        tables("ciao", f"data={other}", f"out={out}", *WORK)
    with open(out / "results.jsonl", "a") as file:
        print(json.dumps(records(out, "run")[0] | {"fingerprint": "f" * 64}), file=file)
    with pytest.raises(UserError, match="fingerprint"):
        tables("ciao", f"out={out}", *WORK)


def test_files_that_are_not_its_own_are_kept(tmp_path):
    (tmp_path / "ciao.md").write_text("notes")
    with pytest.raises(UserError, match="not written by this command"):
        tables("ciao", f"out={tmp_path}")
    with pytest.raises(UserError, match="not a results file"):
        tables("coat", f"out={tmp_path}", f"results={tmp_path / 'ciao.md'}")
    assert (tmp_path / "ciao.md").read_text() == "notes"


def test_presets_hold_the_tuned_values(out):
    tables("presets", f"out={out}", f"to={out / 'presets'}", *BUDGET)
    (path,) = (out / "presets").iterdir()
    preset, best = yaml.safe_load(path.read_text()), max(records(out, "trial"), key=lambda trial: trial["score"])
    assert (path.name, preset.pop("defaults")) == ("ciao_tide_mf.yaml", [{"override /method": "tide"}])
    assert flatten(preset) == best["values"] | best["budget"] | {"backbone.name": "mf"}
    path.write_text("# my own")
    tables("presets", f"out={out}", f"to={out / 'presets'}", *BUDGET, "overwrite=true")
    assert path.read_text() == "# my own"


def test_every_row_can_be_trained_and_every_figure_has_a_row():
    named = {}
    for section in (section for sections in TABLES.values() for section in sections):
        for row in section.rows():
            named.setdefault(id(section.figures), (section.figures, set()))[1].add((row.name, row.backbone))
            assert section.data.has_times or row.method not in ("tide", "pda")
            if row.changes:
                train_options({"method": row.method, **row.changes})
    for figures, names in named.values():
        assert {key[:2] for key in figures} <= names
