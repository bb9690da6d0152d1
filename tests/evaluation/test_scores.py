"""Metrics against plain loops over the log."""

import json
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import scipy.stats
import torch
from support import on_ranks, popshift, small_log, train

from distrib.data.history import History
from distrib.evaluation import metrics
from distrib.evaluation.selection import SelectOptions, Validation, flattening_for
from distrib.evaluation.shift import shifted_ndcg
from distrib.evaluation.truth import Pairs, Truth
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker

CPU = World(torch.device("cpu"))
COLUMNS = ["user", "item", "split", "liked", "time", "rating"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its test split has cold users, cold items, repeated pairs and users with preferences."""
    folder = tmp_path_factory.mktemp("scores")
    small_log(folder / "sparse.parquet", users=900, items=700, rows=900, seed=1)
    small_log(folder / "dense.parquet", users=60, items=300, rows=3000)
    return train(folder / "*.parquet", folder / "run", "method=bpr", "ratios=[6,1,3]", "train.epochs=3")


def plain_metrics(run, dial, k):
    scorer = run.scorer("before", CPU)
    history, batches = scorer.history, run.dataset.rows(run.dataset.splits, COLUMNS)
    rows = [dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True)]
    users = scorer.user_vectors(np.arange(history.num_users), "default").double().numpy()
    items = scorer.item_index(np.arange(history.num_items), "default").vectors.double().numpy()
    had, held_out, counts, recent = defaultdict(set), defaultdict(dict), Counter(), np.zeros(history.num_items)
    end, counted = history.end_time, set()
    for row in rows:
        if row["split"] < 2:
            had[row["user"]].add(row["item"])
        elif row["item"] not in had[row["user"]]:
            held_out[row["user"]][row["item"]] = row
        # A pair counts once, however many splits have it.
        if row["split"] < 2 and row["liked"] and (row["user"], row["item"]) not in counted:
            counted.add((row["user"], row["item"]))
            counts[row["item"]] += 1
            recent[row["item"]] += 0.5 ** ((end - row["time"]) / 1e9 / (run.manifest.scored_half_life or math.inf))
    head = set(sorted(counts, key=lambda item: (-counts[item], item))[: math.ceil(len(counts) / 3)])
    values, exposure = defaultdict(list), Counter()
    for user, own in held_out.items():
        if not (truth := {item for item, row in own.items() if row["liked"]}):
            continue
        scores = items @ users[user] + dial * np.log1p(recent) if user < len(users) else recent
        ranking = sorted(range(len(scores)), key=lambda item: (-scores[item], item))
        top = [item for item in ranking if item not in had[user]][:k]
        exposure.update(top)
        hits = [place for place, item in enumerate(top) if item in truth]
        ideal = sum(1 / math.log2(place + 2) for place in range(min(k, len(truth))))
        values[f"ndcg@{k}"].append(sum(1 / math.log2(place + 2) for place in hits) / ideal)
        values[f"recall@{k}"].append(len(hits) / len(truth))
        values[f"precision@{k}"].append(len(hits) / k)
        values[f"hit_ratio@{k}"].append(bool(hits))
        values[f"mean_popularity@{k}"].append(np.mean([counts[item] for item in top]))
        if truth & head:
            values[f"head_recall@{k}"].append(len(truth & head & set(top)) / len(truth & head))
        best = {item for item, row in own.items() if row["rating"] == 5}
        if 3 <= len(best) < len(own):
            found = len(best.intersection([item for item in ranking if item in own][:3]))
            values["preference_precision@3"].append(found / 3)
            values["preference_recall@3"].append(found / len(best))
    wanted = [item for own in held_out.values() for item, row in own.items() if row["liked"]]
    values["unrankable_share"] = [item not in counts for item in wanted]
    shown = np.array([exposure[item] for item in range(history.num_items)])
    values[f"coverage@{k}"] = [np.mean(shown > 0)]
    values[f"gini@{k}"] = [np.abs(shown[:, None] - shown).mean() / (2 * shown.mean())]
    return values


@pytest.mark.parametrize("dial", [0, 0.5])
def test_every_metric_equals_a_plain_loop(run, tmp_path, dial):
    popshift("evaluate", f"run={run.path}", f"out={tmp_path / 'm.json'}", "k=[5,20]", f"popularity={dial}")
    found = json.loads((tmp_path / "m.json").read_text())["test"]
    assert 0 < found["warm"]["users"] < found["users"] and found["dropped_repeats"] and found["preference_users"]
    for k in (5, 20):
        expected = plain_metrics(run, dial, k)
        assert found["users"] == len(expected[f"ndcg@{k}"])
        assert {name: found[name] for name in expected} == pytest.approx({n: np.mean(v) for n, v in expected.items()})
    parts = [found[part]["users"] * found[part]["ndcg@20"] for part in ("warm", "cold")]
    assert sum(parts) == pytest.approx(sum(expected["ndcg@20"])) and found["unrankable_share"] > 0
    interval = scipy.stats.ttest_1samp(expected["ndcg@20"], 0).confidence_interval()
    assert found["intervals"]["ndcg@20"] == pytest.approx(list(interval))
    assert (found["ndcg@20"] == run.metrics["test"]["ndcg@20"]) == (dial == 0)


@pytest.fixture(scope="module")
def two_users(tmp_path_factory):
    """Files of 1,000, 10 and 1 rows, with two users to score."""
    folder = tmp_path_factory.mktemp("two")
    files = {
        "train": [(user, item) for user in range(100) for item in range(user % 7, user % 7 + 10)],
        "valid": [(0, item) for item in range(10, 15)] + [(7, item) for item in range(10, 15)],
        "test": [(3, 14)],
    }
    for name, pairs in files.items():
        (folder / f"{name}.csv").write_text("user,item\n" + "".join(f"{user},{item}\n" for user, item in pairs))
    return folder


@pytest.mark.parametrize("ranks", [2, 3])
def test_any_number_of_ranks_scores_alike(run, two_users, tmp_path, ranks):
    evaluate = ["evaluate", f"run={run.path}", f"out={tmp_path / 'm.json'}", "device=cpu"]
    fit = ["train", f"data={two_users}", f"out={tmp_path / 'two'}", "train.epochs=2", "device=cpu"]
    assert on_ranks(ranks, [evaluate, fit]) == [None, None]
    found = json.loads((tmp_path / "m.json").read_text())["test"]
    numbers = {name: value for name, value in run.metrics["test"].items() if not isinstance(value, dict)}
    assert {name: found[name] for name in numbers} == pytest.approx(numbers, rel=1e-12)
    small = json.loads((tmp_path / "two" / "metrics.json").read_text())
    assert (small["valid"]["users"], small["test"]["users"], small["train"]["steps"]) == (2, 1, 2)


def liked(rows, items):
    return Pairs(np.array(rows), np.array(items), np.ones(len(rows), bool), np.zeros(len(rows), bool), None)


def test_padding_is_never_a_hit():
    found = metrics.find(np.array([[1, 2] + [-1] * 18]), liked([0], [0]))
    assert metrics.clicks(found, 20)["hit_ratio@20"] == 0


def test_precision_divides_by_k():
    values = metrics.clicks(metrics.find(np.array([[4, 2]]), liked([0], [4])), 20)
    assert (values["precision@20"], values["recall@20"], values["ndcg@20"]) == (0.05, 1, 1)


def test_a_pairs_key_does_not_overflow():
    codes = np.arange(70_000)
    lists = np.stack([(codes + 1) % 70_000, codes], axis=1)
    assert (metrics.find(lists, liked(codes, codes)).positions == 1).all()


def test_reweighting_counts_rare_items_for_more(run):
    ranker = Ranker(run.scorer("held_out", CPU))
    truth = Truth(run.dataset, "valid")
    plain, _ = shifted_ndcg(ranker, truth, truth.users(), [0, 1])
    assert plain == pytest.approx(run.metrics["valid"]["ndcg@20"])
    unshifted, flat = shifted_ndcg(ranker.dialed(4), truth, truth.users(), [0, 1])
    assert flat < unshifted / 2


def test_only_a_split_not_cut_by_time_is_reweighted(run, log, tmp_path):
    options = SelectOptions(shift="worst", dial=True)
    assert flattening_for(History(run.dataset, ["train"]), "valid", options) == [0.0]
    shuffled = train(log, tmp_path / "run", "split=random", "method=softmax", "train.epochs=3", "refit=false")
    ranker = Ranker(shuffled.scorer("held_out", CPU))
    worst, plain = (Validation(ranker.history, each) for each in (options, SelectOptions(dial=True)))
    assert worst.judge(ranker, 0).dial < plain.judge(ranker, 0).dial
