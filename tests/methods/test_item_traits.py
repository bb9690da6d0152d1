"""TIDE's quality against ratings, and against the quality that the synthetic log planted."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from scipy.stats import kendalltau
from support import train

from distrib.data.synth import SynthOptions, planted_quality, synth
from distrib.evaluation.traits import ratings_and_counts
from distrib.parallel.world import World


def quality_of(run):
    return run.scorer("held_out", World(torch.device("cpu"))).item_traits()["quality"]


def tau_b(left, right):
    left, right = (np.sign(np.subtract.outer(values, values)) for values in (left, right))
    return (left * right).sum() / np.sqrt(np.abs(left).sum() * np.abs(right).sum())


def test_metrics_hold_kendall_tau_with_mean_training_ratings(dataset, tmp_path):
    run = train(dataset, tmp_path / "run", "method=tide", "train.epochs=2")
    rows = pq.read_table(dataset.path / "rows.parquet").to_pandas()
    items = (
        rows[rows.split == 0]
        .groupby("item")
        .agg(rating=("rating", "mean"), count=("liked", "size"), likes=("liked", "sum"))
    )
    items = items[items["likes"] > 0]
    assert run.metrics["traits"] == {
        "items": len(items),
        "quality_kendall_tau": pytest.approx(tau_b(quality_of(run), items["rating"].to_numpy()), abs=1e-3),
        "popularity_kendall_tau": pytest.approx(tau_b(items["count"].to_numpy(), items["rating"].to_numpy()), abs=1e-3),
    }


def test_a_constant_quality_has_no_tau(dataset, tmp_path):
    run = train(dataset, tmp_path / "run", "method=tide", "method.ablation=fixq", "train.max_steps=2")
    assert run.metrics["traits"]["quality_kendall_tau"] is None
    assert run.metrics["traits"]["popularity_kendall_tau"] is not None


def test_there_are_no_traits_without_ratings_or_a_quality(log, dataset, tmp_path):
    assert "traits" not in train(log, tmp_path / "a", "method=tide", "columns.rating=none", "train.max_steps=1").metrics
    assert "traits" not in train(dataset, tmp_path / "b", "method=invcf", "train.max_steps=1").metrics


def test_quality_is_closer_to_the_planted_one_than_popularity_is(tmp_path):
    options = SynthOptions(out=str(tmp_path / "log.parquet"))
    synth(options)
    run = train(options.out, tmp_path / "run", "method=tide", "refit=false")
    _, counts = ratings_and_counts(run.model("held_out").history)
    planted = planted_quality(options)[run.dataset.ids("item").to_numpy()[: len(counts)]]
    by_quality, by_count = (kendalltau(values, planted).statistic for values in (quality_of(run), counts))
    assert by_quality > by_count + 0.03
