import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from served_lists import by_user, contents, items_had, recommended, write_ids, write_log
from support import TASTES, popshift, stored, train

import distrib
from distrib import cli
from distrib.data.history import History
from distrib.data.stream import Layout
from distrib.errors import UserError
from distrib.evaluation.periods import periods_in
from distrib.jobs import update as updating
from distrib.jobs.update_options import UpdateOptions
from distrib.jobs.update_rows import continued_stream
from distrib.models.registry import method_names
from distrib.runs.run import Run

COLUMNS = ["user_id", "item_id", "rating", "timestamp"]


def update(run, log, out, *arguments):
    popshift("update", f"run={run.path}", f"input={log}", f"out={out}", "device=cpu", *arguments)
    return Run.finished(out)


def carried_over(run, log, out):
    """An update before its first step, which the command does not offer: new ids would be served at random."""
    return updating.update(
        UpdateOptions(run=str(run.path), input=str(log), out=str(out), device="cpu", epochs=0, accept=True)
    )


def served(run):
    return stored(run.weights_path("served"))


def taste_of(id):
    return int(id[1:]) % TASTES


def test_new_users_and_items_are_learnt_and_the_old_run_is_untouched(cosine_run, days, tmp_path, capsys):
    files, before = contents(cosine_run.path), recommended(cosine_run)
    assert recommended(cosine_run, "k=1", users=["newcomer"])[0]["fallback"]
    run = update(cosine_run, days[1], tmp_path / "run")
    assert "1 new users and 1 new items" in capsys.readouterr().out
    rows, had = recommended(run, "k=10"), items_had(*days)
    lists = by_user(rows)
    assert not any(row["fallback"] or row["item_id"] in had[row["user_id"]] for row in rows)
    assert sum(item == "novelty" or taste_of(item) == 0 for item in lists.pop("newcomer")) >= 9
    offered = Counter(taste_of(user) for user, items in lists.items() if "novelty" in items)
    assert offered[0] >= 30 and offered[0] >= 0.8 * offered.total()
    assert run.manifest.updated_from["fingerprint"] == cosine_run.dataset.fingerprint
    assert run.dial == cosine_run.dial == 0.25
    assert contents(cosine_run.path) == files and recommended(cosine_run) == before


@pytest.fixture(scope="module")
def updated(cosine_run, days, tmp_path_factory):
    return update(cosine_run, days[1], tmp_path_factory.mktemp("updated") / "run")


def test_before_is_the_score_of_the_lists_that_were_being_served(updated, cosine_run, days):
    had, wanted = items_had(days[0]), {}
    for row in pq.read_table(days[1]).to_pylist():
        if row["item_id"] not in had[row["user_id"]]:
            wanted.setdefault(row["user_id"], {})[row["item_id"]] = row["rating"] >= 4
    wanted = {user: liked for user, own in wanted.items() if (liked := {item for item in own if own[item]})}
    gains = 1 / np.log2(np.arange(20) + 2)
    lists = by_user(recommended(cosine_run, users=wanted))
    ndcg = [gains @ np.isin(lists[user], [*liked]) / gains[: len(liked)].sum() for user, liked in wanted.items()]
    before = updated.metrics["before"]
    assert list(before) == ["softmax", "popular"] and before["softmax"]["cold"]["users"] == 1
    assert (before["softmax"]["users"], before["softmax"]["ndcg@20"]) == (len(ndcg), pytest.approx(np.mean(ndcg)))
    assert distrib.evaluate(updated.path)["before"] == distrib.evaluate(cosine_run.path, days[1])["before"] == before


def test_the_gate_writes_the_run_and_then_exits_with_3(updated, cosine_run, days, tmp_path, capsys):
    def status(run, log, out, least):
        try:
            cli.main(["update", f"run={run}", f"input={log}", f"out={out}", "device=cpu", f"min_lift={least}"])
        except SystemExit as stop:
            return stop.code
        return 0

    low, high = updated.metrics["lift"]["interval"]
    assert low > 0 and status(cosine_run.path, days[1], tmp_path / "held", high + 0.01) == 3
    assert "clearly below min_lift" in capsys.readouterr().err
    assert recommended(tmp_path / "held") == recommended(updated)
    # Above the lift itself, but within its interval.
    assert status(cosine_run.path, days[1], tmp_path / "held", high - 0.01) == 0
    empty = write_log(tmp_path / "empty.csv", [], COLUMNS)
    assert status(tmp_path / "held", empty, tmp_path / "next", high + 0.01) == 3


def test_a_held_night_exits_with_3_and_serves_yesterdays_lists_until_it_is_accepted(robust_run, days, tmp_path, capsys):
    pq.read_table(days[1]).to_pandas().assign(item_id="i5").to_parquet(tmp_path / "day.parquet")
    arguments = ["update", f"run={robust_run.path}", f"input={tmp_path / 'day.parquet'}", f"out={tmp_path / 'run'}"]
    with pytest.raises(SystemExit, match="3"):
        cli.main(arguments)
    assert "100% of its rows are of one item" in capsys.readouterr().err
    assert by_user(recommended(tmp_path / "run")) == by_user(recommended(robust_run))
    with pytest.raises(distrib.NightHeld):
        distrib.update(robust_run.path, tmp_path / "day.parquet", tmp_path / "run")
    cli.main([*arguments, "accept=true"])
    assert Run(tmp_path / "run").metrics["train"]["steps"] and not Run(tmp_path / "run").metrics["update"]["held"]


def test_an_empty_day_leaves_the_model_as_it_was(robust_run, days, tmp_path):
    empty = update(robust_run, write_log(tmp_path / "empty.csv", [], COLUMNS), tmp_path / "empty", "min_lift=9")
    assert by_user(recommended(empty)) == by_user(recommended(robust_run))
    assert empty.metrics["before"]["robust"]["users"] == 0
    after = update(empty, days[1], tmp_path / "after")
    assert len(after.metrics["nights"]) == 2 and after.metrics["lift"]["nights"] == 1


@pytest.mark.parametrize("method", ["softmax", "robust"])
def test_no_file_keeps_a_forgotten_user(method, days, tmp_path):
    logs = [tmp_path / "old.parquet", tmp_path / "new.parquet"]
    for day, log in zip(days, logs, strict=True):
        rows = pq.read_table(day).to_pandas().replace({"user_id": {"u7": "leaver"}})
        rows.loc[(rows.user_id == "leaver") & (rows.rating == 5), "item_id"] = "diary"
        rows.to_parquet(log)
    old = train(logs[0], tmp_path / "old", f"method={method}", "method.dim=16", "train.epochs=2")
    new = update(old, logs[1], tmp_path / "new", f"forget_users={write_ids(tmp_path / 'ids', ['leaver', 'unknown'])}")
    was, now = (run.dataset.ids("user").to_pylist() for run in (old, new))
    secrets = [b"leaver", b"diary"]
    if method == "softmax":
        vectors = served(old)["user.weights"]
        secrets.append(vectors[was.index("leaver")].tobytes())
        others = [was.index(user) for user in now[: len(was) - 1]]
        np.testing.assert_array_equal(stored(new.weights_path("before"))["user.weights"], vectors[others])
    for path in filter(Path.is_file, new.path.rglob("*")):
        content = str(pq.read_table(path).to_pydict()).encode() if path.suffix == ".parquet" else path.read_bytes()
        assert not any(secret in content for secret in secrets), path
    assert recommended(new, "k=1", users=["leaver"])[0]["fallback"]
    assert new.metrics["before"][method]["ndcg@20"] > 1.2 * new.metrics["before"]["popular"]["ndcg@20"]


def test_a_new_catalogue_is_ranked_from_then_on_and_not_in_before(days, tmp_path):
    items = [(f"i{item}", f"taste{item % TASTES}") for item in range(199)]
    first = write_log(tmp_path / "first.csv", items, ["item_id", "category"])
    more = write_log(
        tmp_path / "more.csv", [*items, ("novelty", "taste0"), ("unsold", "taste1")], ["item_id", "category"]
    )
    old = train(days[0], tmp_path / "old", "method.dim=16", "train.epochs=2", f"catalog={first}")
    new = update(old, days[1], tmp_path / "new", f"catalog={more}")
    assert "unsold" in by_user(recommended(new, "k=999", users=["u1"]))["u1"]
    served = distrib.evaluate(old.path, days[1])["before"]["robust"]
    for before in (new.metrics["before"]["robust"], distrib.evaluate(new.path)["before"]["robust"]):
        assert before["ndcg@20"] == pytest.approx(served["ndcg@20"], abs=1e-9)
        assert before["unrankable_share"] == served["unrankable_share"] > 0


def test_old_ids_keep_their_rows_and_counts_take_the_nearest(days, tmp_path):
    old = train(days[0], tmp_path / "old", "method=invcf", "method.dim=8", "train.epochs=1")
    new = carried_over(old, days[1], tmp_path / "new")
    before, after = served(old), served(new)
    for was, now in zip(old.model("served").specs, new.model("served").specs, strict=True):
        assert new.dataset.ids(was.side)[: was.num_nodes].equals(old.dataset.ids(was.side)[: was.num_nodes])
        rows = np.arange(was.num_rows)
        if was.labels is not None:
            assert now.labels.tolist() != was.labels.tolist()
            rows = np.abs(now.labels[:, None] - was.labels).argmin(1)
        for name in (f"{was.name}.weights", f"{was.name}.accumulators"):
            np.testing.assert_array_equal(after[name][: len(rows)], before[name][rows])


def test_counts_and_conformity_come_up_to_date(tide_run, days, tmp_path):
    later = 1_700_000_000 + 3 * 10**7
    burst = write_log(tmp_path / "burst.csv", [(f"fan{n}", "i190", 5, later) for n in range(50)], COLUMNS)
    run = carried_over(tide_run, burst, tmp_path / "run")
    before, after = (by_user(recommended(each, "k=999", users=["stranger", "u1"])) for each in (tide_run, run))
    assert after["stranger"][0] == "i190" != before["stranger"][0]
    assert after["u1"].index("i190") < before["u1"].index("i190") / 2
    assert recommended(run, "mode=int", users=["u1"]) == recommended(tide_run, "mode=int", users=["u1"])


def test_rows_seen_before_are_skipped_and_counted(cosine_run, days, tmp_path, capsys):
    same = update(cosine_run, days[0], tmp_path / "same")
    said = capsys.readouterr().out
    assert "Added 0 rows" in said and "Skipped 8,100 rows that the run had seen before" in said
    assert same.metrics["train"]["steps"] == 0
    (tmp_path / "both").mkdir()
    for day in days:
        shutil.copy(day, tmp_path / "both")
    overlapping, exact = (
        update(cosine_run, tmp_path / "both", tmp_path / "a"),
        update(cosine_run, days[1], tmp_path / "b"),
    )
    assert recommended(overlapping) == recommended(exact)


def test_rows_that_the_run_held_out_are_learnt_too(days, tmp_path):
    (tmp_path / "log").mkdir()
    for day in days:
        shutil.copy(day, tmp_path / "log")
    old = train(tmp_path / "log", tmp_path / "old", "method=softmax", "train.epochs=8", "refit=false")
    assert recommended(old, "k=1", users=["newcomer"])[0]["fallback"]
    one_row = write_log(tmp_path / "day.csv", [("a", "a", 5, 1_710_000_000)], COLUMNS)
    items = by_user(recommended(update(old, one_row, tmp_path / "new"), "k=10", users=["newcomer"]))["newcomer"]
    assert sum(item == "novelty" or item[0] == "i" and taste_of(item) == 0 for item in items) >= 9


def test_updates_in_a_row_end_with_the_whole_log(cosine_run, days, tmp_path):
    rows, run = pq.read_table(days[1]), cosine_run
    for day, start in enumerate(range(0, len(rows), 320)):
        pq.write_table(rows[start : start + 320], tmp_path / f"{day}.parquet")
        run = update(run, tmp_path / f"{day}.parquet", tmp_path / f"run{day}")
        shutil.rmtree(tmp_path / f"run{day - 1}", ignore_errors=True)
    lists, had = by_user(recommended(run, "k=1000")), items_had(*days)
    catalogue = set().union(*had.values())
    assert {user: set(items) for user, items in lists.items()} == {user: catalogue - had[user] for user in had}
    assert run.manifest.updates == 3 and run.metrics["train"]["epochs"] == 4
    nights = run.metrics["nights"]
    assert (
        len(nights) == run.metrics["lift"]["nights"] == 3 and nights[0]["start"] < nights[1]["start"] < nights[2]["end"]
    )
    assert nights[2]["scores"]["softmax"]["ndcg@20"] == run.metrics["before"]["softmax"]["ndcg@20"]
    periods, (_, test) = run.metrics["periods"], cosine_run.metrics["periods"]
    assert [night["lift"] for night in nights] == [period["lift"]["softmax"] for period in periods]
    assert test.keys() == periods[0].keys() and test["scores"]["softmax"] == cosine_run.metrics["test"]
    of_format_2 = [night | {"sums": period["sums"]["softmax"]} for night, period in zip(nights, periods, strict=True)]
    assert periods_in({"nights": of_format_2}) == periods_in(run.metrics)


@pytest.mark.parametrize("choice", [*(f"method={name}" for name in method_names()), "backbone=lightgcn"])
def test_every_method_updates(choice, dataset, days, tmp_path):
    old = train(dataset, tmp_path / "old", choice, "train.max_steps=2", "refit=false")
    rows = recommended(update(old, days[1], tmp_path / "new"), "k=1000", "exclude=[]", users=["newcomer"])
    assert "novelty" in by_user(rows)["newcomer"] and not rows[0]["fallback"]


def test_a_log_without_times_updates(tmp_path):
    old = train(
        write_log(tmp_path / "a.csv", [("a", "x"), ("b", "y")]), tmp_path / "old", "split=none", "train.epochs=1"
    )
    run = update(old, write_log(tmp_path / "b.csv", [("a", "x"), ("a", "z"), ("007", "y")]), tmp_path / "new")
    lists = {user: set(items) for user, items in by_user(recommended(run)).items()}
    assert lists == {"a": {"y"}, "b": {"x", "z"}, "007": {"x", "z"}}
    assert run.metrics["nights"][0]["start"] is None


def test_replay_has_each_new_row_once_an_epoch_beside_a_fresh_sample(dataset):
    def liked(splits):
        batches = dataset.rows(splits, ["user", "item", "time", "liked"])
        return Counter(row[:3] for batch in batches for row in zip(*batch.values(), strict=True) if row[3])

    new_rows, old_rows = liked(["test"]), liked(dataset.splits)
    stream = continued_stream(
        History(dataset, dataset.splits), ["test"], 1.5, 7, Layout(256, 128), np.arange(2), 0, True
    )
    epochs = [Counter(), Counter()]
    for step, rows in enumerate(stream.steps(0, 2 * stream.steps_per_epoch)):
        assert rows.epoch == 7
        real = rows.weights > 0
        epochs[step // stream.steps_per_epoch].update(
            zip(*(column[real].tolist() for column in (rows.users, rows.items, rows.times)), strict=True)
        )
    for drawn in epochs:
        assert new_rows <= drawn <= new_rows + old_rows and drawn.total() == int(2.5 * new_rows.total())
    assert ((epochs[0] & epochs[1]) - new_rows).total() < 0.5 * new_rows.total()


def test_mistakes_are_named_and_change_nothing(cosine_run, days, tmp_path, capsys):
    done = update(cosine_run, days[1], tmp_path / "done")
    timeless = write_log(tmp_path / "timeless.csv", [("u1", "i1", 5)], COLUMNS[:3])
    before = contents(cosine_run.path) | contents(tmp_path)
    for log, out, arguments, message in [
        (days[1], cosine_run.path, ["overwrite=true"], "never changes"),
        (days[1], cosine_run.path / "next", [], "never changes"),
        (days[0], done.path, [], "add overwrite=true"),
        (days[1], tmp_path, ["overwrite=true"], "not a popshift run"),
        (timeless, tmp_path / "new", [], "no time column"),
        (timeless, done.path, ["overwrite=true"], "no time column"),
        (tmp_path / "absent.csv", tmp_path / "new", [], "absent.csv"),
    ]:
        with pytest.raises(UserError, match=message):
            update(cosine_run, log, out, *arguments)
    update(cosine_run, days[1], done.path)
    assert "already holds this update" in capsys.readouterr().out
    assert contents(cosine_run.path) | contents(tmp_path) == before
    assert update(cosine_run, days[0], done.path, "overwrite=true").metrics["update"]["new_rows"] == 0
