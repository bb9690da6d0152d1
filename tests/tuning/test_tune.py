import json
import shlex
import shutil

import pyarrow.parquet as pq
import pytest
from cluster_support import Ranks
from support import popshift, small_log

from distrib.commands.train_options import train_options
from distrib.commands.tune import parse
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.errors import UserError
from distrib.options import split_arguments
from distrib.runs.run import Run
from distrib.tuning import search

QUICK = ["method=softmax", "device=cpu", "train.epochs=3", "train.workers=0", "train.batch_size=2048", "method.dim=16"]
TRIALS = 7


def command(data, out, *arguments):
    return ["tune", f"data={getattr(data, 'path', data)}", f"out={out}", *QUICK, *arguments]


def tune(data, out, *arguments):
    popshift(*command(data, out, *arguments))
    return trials_of(out)


def trials_of(folder):
    return json.loads((folder / "trials.json").read_text())


def composed(*arguments):
    return parse(split_arguments(arguments))


@pytest.fixture(scope="module")
def study(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    data = shutil.copy(log, folder / "it's a $log (1).parquet")
    tune(data, folder / "study", f"trials={TRIALS}")
    return folder / "study"


def test_it_starts_from_the_defaults_and_prunes(study):
    trials, defaults = trials_of(study), train_options({"method": "softmax"}).flat()
    assert trials[0]["values"] == {key: defaults[key] for key in ("method.rate", "method.temperature")}
    assert len({json.dumps(trial["values"]) for trial in trials}) == TRIALS
    pruned = [trial for trial in trials if trial["state"] == "pruned"]
    assert any(len(trial["curve"]) < 3 for trial in pruned)
    assert not (study / "running").exists()


def test_the_best_command_gives_the_best_score(study, tmp_path):
    best = json.loads((study / "best.json").read_text())
    assert best["score"] == max(trial["score"] or 0 for trial in trials_of(study))
    program, *arguments = shlex.split(best["command"])
    assert program == "popshift"
    popshift(*arguments, f"out={tmp_path / 'run'}", "refit=false")
    assert Run(tmp_path / "run").metrics["train"]["chosen_score"] == best["score"]


def test_an_interrupted_study_ends_like_a_whole_one(study, dataset, tmp_path, monkeypatch, capsys):
    fit_only = search.fit_only

    def interrupted(options, world, on_epoch):
        def watch(point):
            on_epoch(point)
            if point["epoch"] == 3:
                raise KeyboardInterrupt

        return fit_only(options, world, watch)

    tune(dataset, tmp_path, "trials=2")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search, "fit_only", interrupted)
        tune(dataset, tmp_path, f"trials={TRIALS}", "checkpoint.every_steps=1")
    assert len(trials_of(tmp_path)) == 2
    assert tune(dataset, tmp_path, f"trials={TRIALS}", "overwrite=true") == trials_of(study)
    assert "Resuming the fit" in capsys.readouterr().out


def test_a_requeued_job_keeps_its_finished_study(study, dataset, tmp_path, monkeypatch):
    out = shutil.copytree(study, tmp_path / "study")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert tune(dataset, out, "trials=1", "overwrite=true") == trials_of(study)
    monkeypatch.delenv("SLURM_RESTART_COUNT")
    assert tune(dataset, out, "trials=1", "overwrite=true") == trials_of(study)[:1]


def test_two_ranks_run_the_same_study(study, dataset, tmp_path):
    assert Ranks(2, command(dataset, tmp_path, "trials=4", "parallel=ddp")).wait() == [0, 0]
    for found, expected in zip(trials_of(tmp_path), trials_of(study)[:4], strict=True):
        assert (found["values"], found["state"]) == (expected["values"], expected["state"])
        assert found["score"] == pytest.approx(expected["score"], abs=1e-3)


def test_test_rows_change_nothing(study, log, tmp_path):
    table = pq.read_table(log)
    items = table["item_id"].to_pylist()
    items[-800:] = items[-800:][::-1]
    pq.write_table(table.set_column(1, "item_id", [items]), tmp_path / "scrambled.parquet")
    assert tune(tmp_path / "scrambled.parquet", tmp_path / "study", "trials=2") == trials_of(study)[:2]
    fingerprints = {
        json.loads((each / "manifest.json").read_text())["fingerprint"] for each in (study, tmp_path / "study")
    }
    assert len(fingerprints) == 2


def test_it_follows_the_shift_and_the_seed(log, tmp_path):
    data = prepare(PrepareOptions(input=str(log), out=str(tmp_path / "dataset"), split="random"))
    plain = tune(data, tmp_path / "plain", "trials=1")
    assert tune(data, tmp_path / "worst", "trials=1", "select.shift=worst")[0]["score"] < plain[0]["score"]
    proposals = []
    for seed in (0, 1):
        options = composed(*QUICK, f"seed={seed}")
        proposals.append(
            search.Search(options.train, options.space, data.path, tmp_path).propose([search.Trial(**plain[0])])
        )
    assert proposals[0] != proposals[1]


def test_a_diverged_trial_does_not_end_the_study(dataset, tmp_path):
    huge = ["method=bpr", "method.l2=0.01", "search.method.rate={low:1e30,high:1e31}"]
    trials = tune(dataset, tmp_path, *huge, "trials=3")
    assert [trial["state"] for trial in trials] == ["complete", "diverged", "diverged"]
    assert json.loads((tmp_path / "best.json").read_text())["trial"] == 0


def test_the_time_budget_stops_between_trials(dataset, tmp_path):
    assert len(tune(dataset, tmp_path, "trials=50", "seconds=0.000001")) == 1


def test_another_study_is_refused_and_kept(study, dataset, tmp_path):
    before = trials_of(study)
    with pytest.raises(UserError, match="seed=0, not 1"):
        tune(dataset, study, "seed=1")
    with pytest.raises(UserError, match="other data"):
        tune(small_log(tmp_path / "other.parquet", seed=1), study)
    assert trials_of(study) == before


@pytest.mark.parametrize(("split", "message"), [("temporal", "validation users have"), ("none", "has none")])
def test_too_few_validation_users(tmp_path, split, message):
    with pytest.raises(UserError, match=message):
        tune(small_log(tmp_path / "log.parquet", users=50, rows=900), tmp_path / "study", f"split={split}")
    assert not (tmp_path / "study").exists()


def test_a_fixed_option_leaves_the_space_and_a_range_joins_it():
    options = composed("method=softmax", "method.rate=0.05", "search.method.negatives={low:8,high:64,log:true}")
    assert set(options.space) == {"method.temperature", "method.negatives"}
    first = search.Trial(0, {}, "complete", 0.1, [])
    values = search.Search(options.train, options.space, "dataset", "scratch").propose([first])
    assert isinstance(values["method.negatives"], int) and 8 <= values["method.negatives"] <= 64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["method=popular"], "no open option"),
        (["trials=0"], "at least 1"),
        (["search.seed={low:0,high:9}"], "that can be tuned"),
        (["search.method.rate=0.1"], "must be"),
        (["search.method.rate={low:2,high:1}"], "must be"),
        (["search.method.rate={low:-1,high:1}"], "must be above 0"),
        (["method.rate=0.1", "search.method.rate={low:1,high:2}"], "drop one"),
    ],
)
def test_mistakes_fail_before_any_work(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        popshift("tune", f"out={tmp_path / 'study'}", "method=softmax", *arguments)
    assert not any(tmp_path.iterdir())
