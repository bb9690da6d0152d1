"""`popshift evaluate`."""

import json
from dataclasses import dataclass

from distrib import files
from distrib.commands.printing import say
from distrib.commands.score_tables import describe_before, describe_lift, describe_splits
from distrib.data.dataset import Dataset
from distrib.errors import UserError
from distrib.evaluation import results
from distrib.evaluation.baselines import POPULAR
from distrib.jobs import rescoring
from distrib.options import option
from distrib.parallel.world import World, join
from distrib.ranking.rules import Rules
from distrib.runs.run import Run
from distrib.serving.options import RankingOptions


@dataclass(kw_only=True)
class EvaluateOptions(RankingOptions, Rules):
    """Score a run, or another system's lists, on rows that it has not seen, for all users, beside the baselines.

    Examples:
      popshift evaluate run=runs/first k=[20,50] out=metrics.json
      popshift evaluate run=runs/first data=later.csv
      popshift evaluate run=runs/first diversity=0.3
      popshift evaluate data=dataset recommendations=als.parquet
    """

    run: str | None = option("The run's folder.", None)
    data: str | None = option(
        "With a run: later rows to score its served model on. With `recommendations`: their dataset.", None
    )
    recommendations: str | None = option(
        "In place of a run: a Parquet or CSV file, or a folder of them, with user_id, item_id, and rank or score.", None
    )
    out: str | None = option("A JSON file to write the metrics to.", None)
    k: list[int] = option("The lengths of list to score.", [20], minimum=1, maximum=1_000_000)
    overwrite: bool = option("Replace `out` if it exists.", False)


def evaluate(options: EvaluateOptions) -> results.Results:
    ks = list(dict.fromkeys(options.k))
    if not ks:
        raise UserError("k= is empty")
    inputs = [options.run, options.data, options.recommendations, options.candidates]
    out = files.Output(files.location_of(options.out), "evaluation", options.overwrite, inputs) if options.out else None
    with join(options.device, kernels=options.kernels) as world:
        if out:
            world.on_first(out.check)
        if options.run and not options.recommendations:
            scores = _score_run(options.run, options.data, options.popularity, options, ks, world)
        elif options.data and options.recommendations and not options.run:
            if options.popularity or options.boost or options.need_reranking:
                raise UserError(
                    "popularity= and the rules shape a run's lists, and cannot move finished lists; leave them out"
                )
            scores = _score_lists(options.recommendations, options.data, ks, world)
        else:
            raise UserError("give either run=, or both data= and recommendations=; a run's dataset is RUN/dataset")
        if out:
            world.on_first(lambda: out.write(json.dumps(scores, indent=2, allow_nan=False).encode() + b"\n"))
    return scores


def _score_run(
    path: str, log: str | None, popularity: float, rules: Rules, ks: list[int], world: World
) -> results.Results:
    run = Run.finished(files.location_of(path))
    if log and (kind := files.kind_of(files.location_of(log))) in ("dataset", "run"):
        raise UserError(f"{log} is a popshift {kind}; with run=, data= is a log of later rows")
    if log:
        scores = rescoring.score_further_log(run, log, popularity, rules, ks, world)
    else:
        scores = rescoring.score_held_out(run, popularity, rules, ks, world)
    if rules.boost or rules.need_reranking:
        say("The rules apply to the model alone. The baselines are scored without them.")
    if "before" not in scores:
        say("\n\n".join(describe_splits(scores, run.options.method.name, k) for k in ks))
        return scores
    say("\n\n".join(describe_before(scores["before"], k) for k in ks))
    if scores["before"][POPULAR]["users"]:
        say(f"The lift is {describe_lift(scores['lift'])}.")
    return scores


def _score_lists(location: str, data: str, ks: list[int], world: World) -> results.Results:
    # DuckDB is slow to load, and scoring a run does without it.
    from distrib.evaluation import external

    dataset = Dataset(files.location_of(data))
    if len(dataset.splits) == 1:
        raise UserError(f"{dataset.path} has no held-out rows, so there is nothing to score")
    scores = world.on_first(lambda: external.score_lists(location, dataset, ks), patient=True)
    say("\n\n".join(describe_splits(scores, "the file", k) for k in ks))
    say(external.describe_file(scores["recommendations"]))
    for split in dataset.splits[1:]:
        has_hits = scores[split].get(f"recall@{max(ks)}") != 0
        if note := external.describe_split(split, scores[split], max(ks), has_hits):
            say(note)
    return scores
