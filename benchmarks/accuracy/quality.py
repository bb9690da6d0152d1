"""How closely TIDE's q, and popularity, follow the quality that `synth` plants."""

import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

from benchmarks import measure
from distrib.data.synth import SynthOptions, planted_quality, synth
from distrib.evaluation.traits import ratings_and_counts

SEEDS = 5


def taus(folder: Path, seed: int) -> list[float]:
    options = SynthOptions(out=str(folder / "log.parquet"), seed=seed)
    synth(options)
    run = measure.trained(measure.prepared(Path(options.out), folder / "dataset"), folder / "run", {"method": "tide"})
    scorer = run.scorer("held_out", measure.CPU)
    history = scorer.history
    planted = planted_quality(options)[run.dataset.ids("item").to_numpy()[: history.num_items]]
    estimates = scorer.item_traits()["quality"], ratings_and_counts(history)[1], history.item_counts
    return [kendalltau(values, planted).statistic for values in estimates]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        found = np.array([taus(Path(folder) / str(seed), seed) for seed in range(SEEDS)])
    for name, values in zip(["q", "count of all rows", "count of liked rows"], found.T, strict=True):
        print(f"{name}: mean Kendall τ {values.mean():.3f}; by seed {values.round(3).tolist()}")


if __name__ == "__main__":
    main()
