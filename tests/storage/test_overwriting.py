"""`overwrite=true`, for each command: it replaces what that command wrote, and nothing else."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, popshift

import distrib
from distrib import files
from distrib.data import synth
from distrib.errors import UserError
from distrib.files.paths import entries
from distrib.runs.run import Run
from distrib.training.learner import Learner

pytest_plugins = ["s3_server"]

QUICK = ["method=bpr", "method.dim=4", "train.epochs=1", "train.batch_size=2048", "train.workers=0", "device=cpu"]
OUTS = {
    "prepare": "dataset",
    "train": "run",
    "update": "next",
    "tune": "study",
    "backtest": "backtest",
    "export": "vectors",
    "splits": "splits",
    "recommend": "parts",
    "recommend.csv": "top.csv",
    "recommend.parquet": "top.parquet",
    "evaluate": "scores.json",
    "report": "report.html",
    "report.svg": "dial.svg",
    "synth": "synthetic.parquet",
}
FOLDERS = [name for name, out in OUTS.items() if "." not in out]


def command(name, home):
    """It reads what the commands before it in `OUTS` have put in `home`."""
    name, data, run = name.partition(".")[0], f"data={home}/dataset", f"run={home}/run"
    return [name] + {
        "prepare": [f"input={home}/log.parquet"],
        "train": [data, *QUICK],
        "update": [run, f"input={home}/day.parquet", "device=cpu"],
        "tune": [data, *QUICK, "trials=1"],
        "backtest": [f"data={home}/log.parquet", "methods=[bpr]", "periods=2", *QUICK[2:]],
        "splits": [data],
        "report": [f"runs=[{home}/run]", "dials=[0]", "device=cpu"],
        "synth": [],
    }.get(name, [run, "device=cpu"])


def run_all(home, log):
    rows = pq.read_table(log)
    for name, table in {"log": rows[:8500], "day": rows[8500:]}.items():
        pq.write_table(table, sink := pa.BufferOutputStream())
        files.write_bytes(home / f"{name}.parquet", sink.getvalue().to_pybytes())
    for name, out in OUTS.items():
        popshift(*command(name, home), f"out={home}/{out}")


def contents(folder):
    return {name: (folder / name).read_bytes() for name in entries(folder) if not name.endswith("/")}


@pytest.fixture(scope="module", autouse=True)
def small_synthetic_log():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(synth.SIZES, "demo", (300, 200, 3000))
        yield


@pytest.fixture(scope="module")
def home(log, tmp_path_factory, small_synthetic_log):
    run_all(folder := tmp_path_factory.mktemp("outputs"), log)
    return folder


def test_every_file_that_a_command_writes_is_known_as_its_own(home):
    for name in FOLDERS:
        assert files.own_files(home / OUTS[name]) == entries(home / OUTS[name]), name
    assert not [path for path in home.iterdir() if path.name.startswith(".")]


@pytest.mark.parametrize("name", OUTS)
def test_a_command_replaces_its_output_and_keeps_the_users_files(home, tmp_path, name):
    out, theirs = tmp_path / OUTS[name], {}
    if name in FOLDERS:
        shutil.copytree(home / out.name, out)
        shutil.copytree(home / "run", out / "nested")
        theirs = {f"nested/{each}": content for each, content in contents(out / "nested").items()}
        for folder in {Path(each).parent for each in files.own_files(out) if each.count("/") < 3} | {Path()}:
            if not {"walks", "running"} & {*folder.parts} and "-0" not in folder.name:
                theirs |= {str(folder / each): b"mine" for each in ("index.faiss", "raw.parquet")}
        for each in theirs.keys() - contents(out).keys():
            (out / each).write_bytes(b"mine")
    else:
        shutil.copy(home / out.name, out)
    marker = out / ("_SUCCESS" if name == "recommend" else "manifest.json") if name in FOLDERS else out
    with marker.open() as old:
        popshift(*command(name, home), f"out={out}", "overwrite=true")
        assert not Path(f"/dev/fd/{old.fileno()}").samefile(marker)
    assert theirs.items() <= contents(out).items() and not [*tmp_path.glob(".*")]


def test_no_command_replaces_anothers_output_a_part_of_one_or_a_users_file(home, tmp_path):
    for suffix in ("csv", "parquet", "json", "html", "svg"):
        (tmp_path / f"mine.{suffix}").write_text('user_id,item_id,rank\n{"popular": 1}\n')
        (tmp_path / f"log.{suffix}").symlink_to(home / "log.parquet")
        for out in OUTS.values():
            (tmp_path / f"{out.replace('.', '_')}.{suffix}").symlink_to(home / out)
    shutil.copy(home / "run" / "metrics.json", tmp_path / "copy.json")
    parts = ["run/manifest.json", "run/metrics.json", "run/dataset", "run/models/new", "backtest/report.html"]
    parts += ["dataset/users.parquet", "dataset/index/new.csv", "study/best.json", "vectors/items.parquet"]
    before = contents(home) | contents(tmp_path)
    for name, own in OUTS.items():
        suffix, program = Path(own).suffix, name.partition(".")[0]
        same = {home / out for other, out in OUTS.items() if other.partition(".")[0] == program}
        targets = [*tmp_path.glob(f"*{suffix or '.csv'}"), *(home / each for each in parts if each.endswith(suffix))]
        for target in [home / "log.parquet", *(each for each in targets if each.resolve() not in same)]:
            with pytest.raises(UserError, match="choose another out=|must end in|never changes"):
                popshift(*command(name, home), f"out={target}", "overwrite=true")
    with pytest.raises(UserError, match="would replace the input"):
        popshift("prepare", f"input={home}/dataset/users.parquet", f"out={home}/dataset", "overwrite=true")
    with pytest.raises(UserError, match="the run's own files"):
        distrib.prepare(pq.read_table(home / "log.parquet"), home / "run" / "dataset", overwrite=True)
    assert contents(home) | contents(tmp_path) == before


def test_format_1_is_replaced_too(home, tmp_path):
    stored = shutil.copytree(ROOT / "tests" / "formats" / "1", tmp_path / "1")
    shutil.copytree(stored / "dataset", stored / "finished" / "dataset")
    for name, out in {"prepare": stored / "dataset", "train": stored / "finished"}.items():
        (out / "raw.parquet").write_bytes(b"mine")
        popshift(*command(name, home), f"out={out}", "overwrite=true")
        assert set(entries(out)) - set(files.own_files(out)) == {"raw.parquet"}


def test_the_old_model_serves_until_the_new_one_is_whole(home, tmp_path, monkeypatch, capsys):
    out, step, steps = shutil.copytree(home / "run", tmp_path / "run"), Learner.step, iter(range(7))
    job = [*command("train", home), "seed=1", "train.batch_size=512", "checkpoint.every_steps=2"]
    before = contents(out)

    def interrupted(*arguments):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "step", interrupted)
        popshift(*job, f"out={out}", "overwrite=true")
    assert contents(out) == before
    popshift(*job, f"out={out}", "overwrite=true")
    assert "Resuming the fit from step" in capsys.readouterr().out
    assert Run(out).options.seed == 1 and [*tmp_path.iterdir()] == [out]


def test_a_run_from_before_an_option_was_added_is_found_and_resumed(home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, entry, stem in [("train", "options", "bpr"), ("tune", "terms", "bpr-tune")]:
        out = shutil.copytree(home / OUTS[name], tmp_path / "runs" / f"dataset-{stem}-0123abcd")
        manifest = json.loads((out / "manifest.json").read_bytes())
        del manifest[entry]["train.group_size"]
        files.write_json(out / "manifest.json", manifest)
        popshift(*command(name, home))
        said = capsys.readouterr().out
        assert str(out) in said and "Training" not in said


def test_changed_code_of_a_custom_method_is_not_already_finished(home, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("POPSHIFT_METHODS", str(tmp_path))
    shutil.copy(ROOT / "configs" / "method" / "bpr.yaml", tmp_path / "mine.yaml")
    source = (ROOT / "distrib" / "models" / "methods" / "bpr.py").read_text()
    job = [*command("train", home), "method=mine", f"out={tmp_path / 'run'}"]
    for text, said in [(source, "Training"), (f"{source}\n# A comment.\n", "has already finished")]:
        (tmp_path / "mine.py").write_text(text)
        popshift(*job)
        assert said in capsys.readouterr().out
    (tmp_path / "mine.py").write_text(f"{source}\nprint('the new code')\n")
    with pytest.raises(UserError, match="other code: the method's file has changed"):
        popshift(*job)
    assert "the new code" in capsys.readouterr().out


def test_every_command_reads_and_writes_s3_as_it_does_a_disk(home, log, s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("POPSHIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    run_all(bucket := files.location_of(s3_bucket) / "a b", log)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
    assert {name.partition("/")[0] for name in entries(bucket)} == {path.name for path in home.iterdir()}
    for name in ("top.csv", "scores.json", "vectors/items.parquet", "study/trials.json", "synthetic.parquet"):
        assert (bucket / name).read_bytes() == (home / name).read_bytes(), name
    for name in FOLDERS:
        assert files.own_files(bucket / OUTS[name]) == entries(bucket / OUTS[name]), name
    files.write_bytes(bucket / "run" / "notes.txt", b"mine")
    replaced = distrib.train(str(bucket / "dataset"), str(bucket / "run"), method="popular", overwrite=True)
    assert distrib.evaluate(replaced.path)["test"]["users"] and distrib.load(replaced.path).recommend("u1")
    assert (bucket / "run" / "notes.txt").read_bytes() == b"mine"
    for name in OUTS:
        with pytest.raises(UserError, match="give a local path or an s3:// address"):
            popshift(*command(name, home), f"out=gs://bucket/{OUTS[name]}")


def test_the_manuals_commands_run(home, s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("POPSHIFT_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    pq.read_table(home / "log.parquet").to_pandas().to_csv("ratings.csv", index=False)
    shutil.copytree(home / "dataset", "dataset")
    files.write_bytes(files.location_of(s3_bucket) / "events/0.parquet", (home / "log.parquet").read_bytes())
    text = "".join((ROOT / "docs" / page).read_text() for page in ("checkpoints.md", "tuning.md"))
    lines = re.findall(r"^(?:popshift |torchrun \S+ (?:-m distrib |launch/))(.*)", text, re.MULTILINE)
    assert len(lines) == 8
    for line in lines:
        name, *arguments = shlex.split(line.replace("train.py", "train").replace("s3://shop", s3_bucket), comments=True)
        shorter = {"train": QUICK, "tune": [*QUICK[2:], "trials=1"]}.get(name, [])
        popshift(name, *{word.partition("=")[0]: word for word in [*arguments, *shorter]}.values())
