"""A model's metrics on every held-out split, beside `popular`'s, and the table that shows them."""

from collections.abc import Sequence
from typing import Any

from distrib import console
from distrib.evaluation.metrics import PREFERENCE_K
from distrib.evaluation.scoring import score_split
from distrib.evaluation.truth import Truth
from distrib.ranking.ranker import FixedRanker, Ranker
from distrib.ranking.scorer import Scorer

Results = dict[str, Any]


def score_model(scorer: Scorer, dial: float, ks: Sequence[int], limit: int | None = None) -> Results:
    dataset = scorer.history.dataset
    truths = [Truth(dataset, split) for split in dataset.splits[1:]]
    if not truths:
        return {}

    def every_split(ranker: Ranker | FixedRanker) -> Results:
        return {truth.split: score_split(ranker, truth, ks, limit) for truth in truths}

    modes = {mode: every_split(Ranker(scorer, mode).dialed(dial)) for mode in scorer.method.modes}
    results = modes[scorer.method.modes[0]] | ({"modes": modes} if len(modes) > 1 else {})
    return results | {"popular": every_split(FixedRanker.popular(scorer.history, scorer.world, scorer.half_life))}


def describe(results: Results, name: str, k: int) -> str:
    """A row for each split and ranking, with 95% intervals over users."""
    if "popular" not in results:
        return "No rows were held out, so there is nothing to score."
    rankings = {f"{name} {mode}": splits for mode, splits in results.get("modes", {}).items()} or {name: results}
    rankings["popular"] = results["popular"]
    columns = {f"recall@{k}": f"Recall@{k}", f"ndcg@{k}": f"NDCG@{k}", f"precision@{k}": f"Precision@{k}"}
    preference = f"preference_precision@{PREFERENCE_K}"
    if any(preference in results[split] for split in results["popular"]):
        columns[preference] = f"Preference P@{PREFERENCE_K}"
    rows, notes = [], []
    for split, baseline in results["popular"].items():
        for label, splits in rankings.items():
            scores = splits[split]
            warm = scores.get("warm", {"users": 0})
            cells = [_cell(scores, metric) for metric in columns]
            rows.append(
                [f"{split}: {label}", f"{scores['users']:,}", *cells, f"{warm['users']:,}", _cell(warm, f"ndcg@{k}")]
            )
        notes += _notes(split, results[split], baseline, name, k)
    header = ["", "Users", *columns.values(), "Warm users", f"Warm NDCG@{k}"]
    return "\n".join(
        [console.table(header, rows), "± is a 95% interval over users. Warm users have a training row.", *notes]
    )


def _cell(scores: Results, metric: str) -> str:
    if metric not in scores:
        return "-"
    interval = scores["intervals"].get(metric)
    return f"{scores[metric]:.4f}" + (f" ± {interval[1] - scores[metric]:.4f}" if interval else "")


def _notes(split: str, scores: Results, baseline: Results, name: str, k: int) -> list[str]:
    metric, notes = f"ndcg@{k}", []
    if baseline.get(metric, 0) > scores.get(metric, 0) + 1e-12:
        notes.append(f"popular wins on {split}: NDCG@{k} {baseline[metric]:.4f} against {name}'s {scores[metric]:.4f}.")
    if "sampled_from" in scores:
        notes.append(
            f"{split} covers a sample of its {scores['sampled_from']:,} users; `popshift evaluate` covers all."
        )
    if scores["dropped_repeats"]:
        notes.append(f"{split} leaves out {scores['dropped_repeats']:,} pairs that the user already had.")
    return notes
