import json
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from served_lists import by_user, items_had, read_csv, recommended, write_ids, write_log
from support import popshift, stored, train

import distrib
from distrib.errors import UserError
from distrib.runs import weights

QUICK = ["method=softmax", "method.dim=4", "train.epochs=1", "split=none"]


def served_folder(run):
    return run.weights_path("served")


def test_lists_equal_a_full_sort_of_the_stored_weights(cosine_run, days):
    arrays, dataset, had = stored(served_folder(cosine_run)), cosine_run.dataset, items_had(days[0])
    users, items = (arrays[f"{side}.weights"].astype(float) for side in ("user", "item"))
    cosines = users @ items.T / np.outer(np.linalg.norm(users, axis=1), np.linalg.norm(items, axis=1))
    recent = cosine_run.model("served").history.decayed_counts(cosine_run.manifest.half_life)
    scores = cosines / cosine_run.options.method.temperature + (0.25 - 1) * np.log1p(recent)
    rows, item_ids = recommended(cosine_run, "k=7", "popularity=-1"), dataset.ids("item").to_pylist()
    assert list(rows[0]) == ["user_id", "item_id", "rank", "score", "fallback"]
    lists, listed_scores, ranks = (by_user(rows, column) for column in ("item_id", "score", "rank"))
    assert len(lists) == dataset.num_users == len(scores)
    for user, own in zip(dataset.ids("user").to_pylist(), scores, strict=True):
        best = [code for code in np.argsort(-own) if item_ids[code] not in had[user]][:7]
        assert lists[user] == [item_ids[code] for code in best]
        assert listed_scores[user] == pytest.approx(own[best], abs=1e-5)
        assert ranks[user] == [1, 2, 3, 4, 5, 6, 7]


def test_a_known_a_filtered_out_and_an_unseen_user_get_three_lists(tmp_path, capsys):
    rows = [(f"u{user}", f"i{(user + step) % 8}") for user in range(8) for step in range(3)] + [("rare", "i0")]
    run = train(write_log(tmp_path / "log.csv", rows), tmp_path / "run", *QUICK, "min_count=2")
    found = recommended(run, "k=3", users=["unseen", "u1", "rare", "u1"])
    assert list(by_user(found, "fallback").items()) == [
        ("unseen", [True] * 3),
        ("u1", [False] * 3),
        ("rare", [True] * 3),
    ]
    assert "users: 2 of 3 ids are not in the log ('unseen', 'rare')" in capsys.readouterr().out


def test_a_user_with_ten_of_twelve_items_gets_two_rows(tmp_path):
    rows = [("keen", item) for item in range(10)] + [("other", 10), ("other", 11)]
    run = train(write_log(tmp_path / "log.csv", rows), tmp_path / "run", *QUICK)
    assert sorted(by_user(recommended(run))["keen"]) == [10, 11]
    assert len(by_user(recommended(run, f"k={2**62}", "exclude=[]"))["keen"]) == 12


def test_ids_that_look_alike_stay_distinct(tmp_path):
    ids = [str(2**53), str(2**53 + 1), "007", "7", "NA"]
    run = train(
        write_log(tmp_path / "log.csv", [(id, id) for id in [*ids, ""]] + [("", "7")]), tmp_path / "run", *QUICK
    )
    assert {user: set(items) for user, items in by_user(recommended(run)).items()} == {id: {*ids} - {id} for id in ids}
    assert list(by_user(recommended(run, users=["007"]))) == ["007"]


def test_integer_ids_stay_integers_unless_an_asked_id_is_not_one(tmp_path, capsys):
    run = train(write_log(tmp_path / "log.csv", [(7, 1), (2**53 + 1, 2)]), tmp_path / "run", *QUICK)
    assert by_user(recommended(run, "k=1", users=[2**53 + 1, 2**53]), "fallback") == {2**53 + 1: [False], 2**53: [True]}
    assert by_user(recommended(run, "k=1", users=["7.0", '"7"', "9.0 "]), "fallback") == {7: [False], 9: [True]}
    assert "written as text" not in capsys.readouterr().out
    for other in ("007", "0x7", "seven"):
        assert by_user(recommended(run, "k=1", users=[7, other]), "fallback") == {"7": [False], other: [True]}
        assert f"written as text, not as this run's int64, because users= has {other!r}" in capsys.readouterr().out


def test_filters_find_ids_that_differ_only_in_form(tmp_path):
    run = train(write_log(tmp_path / "log.csv", [(item, item) for item in range(7)]), tmp_path / "run", *QUICK)
    model, forms = distrib.load(run.path), ["1 ", "2.0", '"3"']
    assert sorted(by_user(recommended(run, exclude_items=[*forms, "004"]))[0]) == [5, 6]
    assert sorted(by_user(recommended(run, items=forms))[0]) == [1, 2, 3]
    assert sorted(model.recommend("0.0", exclude_items=[*forms, "004"]).items) == [5, 6]
    assert sorted(model.recommend(history=forms).items) == [0, 4, 5, 6]


IDS = st.one_of(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), min_size=1, max_size=8).filter(str.strip),
    st.integers(-(2**65), 2**65).map(str),
    st.sampled_from(["007", "NA", "null", "1e3", "=1+1", 'a"b', "a,b", "用户"]),
)


@settings(max_examples=8)
@given(st.lists(IDS, min_size=3, max_size=9, unique=True), st.sampled_from(["csv", "jsonl", "parquet"]))
def test_any_ids_come_back_unchanged(ids, form):
    with tempfile.TemporaryDirectory() as scratch:
        log, out = Path(scratch) / f"log.{form}", Path(scratch) / "top.csv"
        if form == "csv":
            write_log(log, zip(ids, ids, strict=True))
        elif form == "jsonl":
            log.write_text("\n".join(json.dumps({"user_id": id, "item_id": id}) for id in ids))
        else:
            pq.write_table(pa.table({"user_id": ids, "item_id": ids}), log)
        run = train(log, Path(scratch) / "run", "method=popular", "split=none")
        popshift("recommend", f"run={run.path}", f"out={out}", "spreadsheet=false")
        for rows in (read_csv(out), recommended(run)):
            pairs = sorted((str(row["user_id"]), str(row["item_id"])) for row in rows)
            assert pairs == sorted((user, item) for user in ids for item in ids if user != item)


def test_odd_ids_stay_text_in_a_csv(tmp_path, capsys):
    formulas, signed = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|x!A0"], ["+1", "-7", "-3kQ_x-9", "@имя"]
    others = ['say "hi"', "a,b", "it's", "a=b", "товар", "商品"]
    log = write_log(tmp_path / "log.csv", [(id, id) for id in formulas + signed + others])
    run, out = train(log, tmp_path / "run", *QUICK), tmp_path / "a=b, 'é'.csv"
    for arguments, escaped in [([], formulas), (["spreadsheet=true"], formulas + signed), (["spreadsheet=false"], [])]:
        expected = [f"'{id}" if id in escaped else id for id in formulas + signed]
        popshift("recommend", f"run={run.path}", f"out={out}", "overwrite=true", *arguments)
        for column in ("user_id", "item_id"):
            assert {row[column] for row in read_csv(out)} == {*expected, *others}
        assert ("spreadsheet=false" in capsys.readouterr().out) == bool(escaped)


@pytest.mark.parametrize("user", ["u3", "unseen"])
@pytest.mark.parametrize("name", ["cosine_run", "tide_run"])
def test_filters_apply_before_the_top_k(name, user, request):
    run = request.getfixturevalue(name)
    everything = by_user(recommended(run, "k=1000", users=[user]))[user]
    twenty = everything[:60:3]
    assert by_user(recommended(run, "k=5", users=[user], exclude_items=everything[:3]))[user] == everything[3:8]
    assert by_user(recommended(run, "k=5", users=[user], items=twenty, exclude_items=twenty[:3]))[user] == twenty[3:8]


def test_unknown_ids_in_a_filter_are_counted_and_shown(cosine_run, capsys):
    rows = recommended(cosine_run, items=["i1", "i2", *(f"gone{n}" for n in range(7))], exclude_items=["i2", "what"])
    assert {row["item_id"] for row in rows} == {"i1"}
    said = capsys.readouterr().out
    assert "items: 7 of 9 ids are not in the log ('gone0', 'gone1', 'gone2', 'gone3', 'gone4', …)" in said
    assert "exclude_items: 1 of 2 ids is not in the log ('what')" in said
    assert recommended(cosine_run, exclude_items=[]) == recommended(cosine_run)


@pytest.mark.parametrize(
    "arguments, id_files, message",
    [
        ([], {"items": ["nothing"]}, "no item .* is left after items="),
        ([], {"items": []}, "no item .* is left after items="),
        ([], {"items": ["i1"], "exclude_items": ["i1"]}, "left after items= and exclude_items="),
        ([], {"users": []}, "holds no id"),
        (["users=absent.txt"], {}, "absent.txt"),
        (["items_where=price > 1"], {}, "this run has none"),
        (["history=absent.csv"], {}, "absent.csv"),
        (["mode=int"], {}, "mode=int"),
        (["exclude=[tests]"], {}, "splits are train, valid, test"),
        (["k=0"], {}, "at least 1"),
        (["spreadsheet=true"], {}, "csv"),
    ],
)
def test_mistakes_are_named_and_write_nothing(arguments, id_files, message, cosine_run, tmp_path):
    arguments = arguments + [f"{name}={write_ids(tmp_path / name, ids)}" for name, ids in id_files.items()]
    with pytest.raises(UserError, match=message):
        popshift("recommend", f"run={cosine_run.path}", f"out={tmp_path / 'top.parquet'}", *arguments)
    assert {path.name for path in tmp_path.iterdir()} == set(id_files)


def test_exclude_names_the_splits_to_leave_out(cosine_run):
    dataset, lists = cosine_run.dataset, by_user(recommended(cosine_run, "k=1000", "exclude=[train,valid]"))
    rows = pq.read_table(dataset.path / "rows.parquet").to_pandas()
    items = np.array(dataset.ids("item").to_pylist())
    for code, user in enumerate(dataset.ids("user").to_pylist()):
        assert set(lists[user]) == set(items) - set(items[rows.item[(rows.user == code) & (rows.split < 2)]])


def test_repeats_stay_in_the_lists_and_are_scored_apart(tmp_path):
    # Each user buys a staple every day, and on the last day also something that has never been sold.
    rows = [(f"u{user}", f"staple{user % 4}", 1_700_000_000 + 86400 * day) for user in range(12) for day in range(10)]
    rows += [(f"u{user}", "launch", 1_700_000_000 + 86400 * 9) for user in range(12)]
    log = write_log(tmp_path / "log.csv", rows, ["user_id", "item_id", "timestamp"])
    arguments = ["method=softmax", "train.epochs=10", "cuts=[2023-11-22,2023-11-23]", "refit=false"]
    run = train(log, tmp_path / "repeats", *arguments, "repeats=true")
    assert by_user(recommended(run, "k=1")) == {f"u{user}": [f"staple{user % 4}"] for user in range(12)}
    assert "staple0" not in by_user(recommended(run, "exclude=[train]"))["u0"]
    scores = run.metrics["test"]
    assert (scores["repeat_recall@20"], scores["new_recall@20"], scores["recall@20"]) == (1, 0, 0.5)
    assert scores["ndcg@20"] == pytest.approx(1 / (1 + 1 / math.log2(3)))
    plain = train(log, tmp_path / "plain", *arguments)
    assert "staple0" not in by_user(recommended(plain))["u0"]
    assert (plain.metrics["test"]["recall@20"], plain.metrics["test"]["dropped_repeats"]) == (0, 12)


@pytest.mark.parametrize("table", ["item", "user"])
@pytest.mark.parametrize("command, out", [("recommend", "top.csv"), ("recommend", "parts"), ("export", "vectors")])
def test_a_nan_in_a_vector_is_an_error_and_nothing_is_written(table, command, out, cosine_run, tmp_path):
    shutil.copytree(cosine_run.path, tmp_path / "run")
    folder = tmp_path / "run" / served_folder(cosine_run).relative_to(cosine_run.path)
    manifest = weights.read_manifest(folder)
    part = folder / manifest["files"][0]["name"]
    arrays = {name: array.copy() for name, array in safetensors.numpy.load_file(part).items()}
    arrays[f"{table}.weights"][-1, 0] = np.nan
    safetensors.numpy.save_file(arrays, part)
    # With true checksums, as if training had stored it.
    manifest["files"][0] |= {"sha256": weights._digest(part), "bytes": part.stat().st_size}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"sha256": weights._digest_of_json(manifest)}))
    with pytest.raises(UserError, match="not finite"):
        popshift(command, f"run={tmp_path / 'run'}", f"out={tmp_path / out}")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_run_stands_alone(days, tmp_path):
    log, dataset = shutil.copy(days[0], tmp_path / "log.parquet"), tmp_path / "dataset"
    popshift("prepare", f"input={log}", f"out={dataset}")
    run = train(dataset, tmp_path / "run", "method=tide", "train.max_steps=3")
    before = recommended(run)
    popshift("prepare", f"input={days[1]}", f"out={dataset}", "overwrite=true")
    assert recommended(run) == before
    moved = shutil.copytree(run.path, tmp_path / "else where" / "run", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.rmtree(run.path)
    shutil.rmtree(dataset)
    log.unlink()
    assert recommended(moved) == before
    popshift("export", f"run={moved}", f"out={tmp_path / 'vectors'}")
    popshift("update", f"run={moved}", f"input={days[1]}", f"out={tmp_path / 'updated'}")


@pytest.mark.parametrize("name, separator, liked", [("ml-latest-small.csv", ",", 3), ("movietweetings.dat", "::", 6)])
def test_on_real_logs_only_users_without_a_positive_get_the_fallback(name, separator, liked, real_data, tmp_path):
    log = real_data / "logs" / name
    rows = [line.split(separator) for line in log.read_text().splitlines() if line[0].isdigit()]
    found = recommended(train(log, tmp_path / "run", "train.max_steps=20"), "k=1")
    assert {str(row["user_id"]) for row in found} == {row[0] for row in rows}
    personal = {str(row["user_id"]) for row in found if not row["fallback"]}
    assert personal == {row[0] for row in rows if float(row[2]) >= liked}
    assert {str(row["item_id"]) for row in found} <= {row[1] for row in rows}
