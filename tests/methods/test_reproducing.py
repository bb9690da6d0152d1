"""A reported figure owes nothing to the test split, or to epochs after the chosen one."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from method_cases import BACKBONE_CASES
from support import assert_same_weights, train

from distrib.data.preparation.prepare import PrepareOptions, prepare

# The rate is high so that the score peaks within a few epochs.
SHORT = ["method.dim=16", "method.rate=0.2", "train.max_epochs=60", "refit=false"]


def held_out(run):
    return run.weights_path("held_out")


@pytest.fixture(scope="module")
def twins(log, tmp_path_factory):
    """Two given splits that differ in their test rows alone: items and ratings scrambled, and some ids new."""
    rows, random, datasets = pq.read_table(log), np.random.default_rng(0), []
    test = rows[3600:4200].to_pydict()
    scrambled = test | {name: random.permutation(test[name]).tolist() for name in ("item_id", "rating")}
    scrambled["item_id"][:20] = [f"a{number}" for number in range(20)]
    for columns in (test, scrambled):
        folder = tmp_path_factory.mktemp("given")
        for name, part in {"train": rows[:3000], "valid": rows[3000:3600], "test": pa.table(columns)}.items():
            pq.write_table(part, folder / f"{name}.parquet")
        out = tmp_path_factory.mktemp("twin") / "dataset"
        datasets.append(prepare(PrepareOptions(input=str(folder), out=str(out), split="given", min_rating=4)))
    return datasets


@pytest.mark.parametrize(
    ("method", "backbone"),
    [
        ("bpr", "lightgcn_exact"),
        ("invcf", "lightgcn_scalable"),
        # These read the most from the data: counts, times, or each user's items.
        *((method, "mf") for method in ("tide", "pda", "sdro", "ips", "robust")),
    ],
)
def test_scrambled_test_labels_change_neither_the_epoch_nor_the_weights(twins, tmp_path, method, backbone):
    """LightGCN's issue 21."""
    arguments = [f"method={method}", *BACKBONE_CASES[backbone], *SHORT, "train.patience=2"]
    true, scrambled = (train(twin, tmp_path / str(place), *arguments) for place, twin in enumerate(twins))
    assert true.metrics["train"]["chosen_epoch"] == scrambled.metrics["train"]["chosen_epoch"]
    assert true.metrics["train"]["chosen_epoch"] < true.metrics["train"]["epochs"]
    assert_same_weights(held_out(true), held_out(scrambled), exactly=True)
    assert true.metrics["valid"] == scrambled.metrics["valid"]
    assert true.metrics["test"]["ndcg@20"] != scrambled.metrics["test"]["ndcg@20"]


@pytest.mark.parametrize("backbone", ["lightgcn_exact", "lightgcn_scalable"])
def test_more_patience_with_the_same_best_epoch_gives_the_same_metrics(twins, tmp_path, backbone):
    """RecBole's issue 1477, where LightGCN was scored with vectors cached from its last epoch."""
    arguments = ["method=softmax", *BACKBONE_CASES[backbone], *SHORT]
    brief, long = (train(twins[0], tmp_path / str(n), *arguments, f"train.patience={n}").metrics for n in (3, 10))
    assert brief["train"]["chosen_epoch"] == long["train"]["chosen_epoch"]
    assert long["train"]["epochs"] == brief["train"]["epochs"] + 7
    assert brief["test"] == long["test"]
    assert long["valid"]["warm"]["ndcg@20"] == pytest.approx(long["train"]["chosen_score"], abs=1e-9)
