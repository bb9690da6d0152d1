"""`popshift evaluate`."""

from dataclasses import dataclass

from distrib import console, files
from distrib.errors import UserError
from distrib.evaluation import results
from distrib.options import option
from distrib.parallel import world as ranks
from distrib.serving.options import RankingOptions
from distrib.training.run import Run


@dataclass(kw_only=True)
class EvaluateOptions(RankingOptions):
    """Score a run's held-out fit on every held-out split, for all users, beside `popular`.

    Example:
      popshift evaluate run=runs/first k=[20,50] out=metrics.json
    """

    run: str = option("The run's folder.")
    out: str | None = option("A JSON file to write the metrics to.", None)
    k: list[int] = option("The lengths of list to score.", [20], minimum=1, maximum=1_000_000)
    overwrite: bool = option("Replace `out` if it exists.", False)


def evaluate(options: EvaluateOptions) -> results.Results:
    ks = list(dict.fromkeys(options.k))
    if not ks:
        raise UserError("k= is empty")
    out = options.out and files.path_of(options.out)
    with ranks.join(options.device) as world:
        run = Run.finished(files.path_of(options.run))
        if len(run.dataset.splits) == 1:
            raise UserError(f"{run.path} was trained with no rows held out, so there is nothing to score")
        if out:
            world.on_first(lambda: files.check_file_target(out, options.overwrite))
        scores = results.score_model(run.scorer("held_out", world), run.dial + options.popularity, ks)
        if out:
            world.on_first(lambda: files.write_json(out, scores))
    console.say("\n\n".join(results.describe(scores, run.options.method.name, k) for k in ks))
    return scores
