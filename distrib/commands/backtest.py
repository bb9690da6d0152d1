"""`popshift backtest`."""

from collections.abc import Mapping
from typing import Any

from distrib import console, files
from distrib import options as option_lists
from distrib.commands.printing import say
from distrib.commands.score_tables import describe_lift
from distrib.commands.train_options import train_options
from distrib.errors import UserError
from distrib.evaluation.baselines import POPULAR
from distrib.evaluation.periods import periods_in
from distrib.jobs import backtest as backtesting
from distrib.jobs.backtest_options import Backtest, BacktestOptions
from distrib.jobs.backtest_results import NDCG
from distrib.report.walks import backtest_page

_SHARED = ("data", "out", "overwrite")
_NO_MEANING = ("refit", "split", "ratios", "cuts")


def parse(given: Mapping[str, Any]) -> Backtest:
    """An option under `method.` goes to each method that has it."""
    for key in given:
        if key.removeprefix("prepare.") in _NO_MEANING:
            raise UserError(f"{key}= has no meaning in a backtest; choose its periods with periods=, every= and start=")
    if "method" in given and "methods" in given:
        raise UserError("give methods= or method=, not both")
    options, rest = option_lists.build_own(BacktestOptions, given)
    rest |= {key: given[key] for key in _SHARED if key in given}
    common = {key: value for key, value in rest.items() if not key.startswith("method.")}
    choices = [{"method": name} for name in dict.fromkeys(options.methods)] if "methods" in given else [{}]
    trainings, unused = [], rest.keys() - common.keys()
    for choice in choices:
        known = train_options(common | choice).flat().keys() & rest.keys()
        trainings.append(train_options(common | choice | {key: rest[key] for key in known}))
        unused -= known
    trainings = [training for training in trainings if training.method.name != POPULAR]
    if not trainings:
        raise UserError("methods= needs a method to train; popular is always scored beside them")
    if unused:
        raise UserError(f"unknown option {min(unused)}: none of these methods has it")
    return Backtest(options, trainings)


def help_text(given: Mapping[str, Any]) -> str:
    return option_lists.help_text(BacktestOptions)


def backtest(options: Backtest) -> dict[str, Any]:
    verdicts = []

    def write_page(folder: files.Location) -> None:
        page = backtest_page(folder)
        files.write_bytes(folder / "report.html", page.html())
        verdicts.append(page.summary.text)

    out = backtesting.backtest(options, write_page)
    metrics = files.read_json(out / "metrics.json")
    say("\n".join([_describe(metrics), *verdicts, f"The backtest is in {out}"]))
    return metrics


def _describe(metrics: Mapping[str, Any]) -> str:
    def cells(by_name: Mapping[str, Any], spreads: Mapping[str, float | None]) -> list[str]:
        found = [f"{by_name[POPULAR]['users']:,}"]
        for name, scores in by_name.items():
            spread = spreads.get(name)
            found.append(
                f"{scores[NDCG]:.4f}" + ("" if spread is None else f" (sd {spread:.4f})") if NDCG in scores else "-"
            )
        return found

    overall, periods = metrics["overall"], periods_in(metrics)
    rows = [[str(each.start)[:19].replace("T", " "), *cells(each.scores, each.spread)] for each in periods]
    rows.append(["All", *cells(overall["scores"], overall["spread"])])
    lines = [console.table(["NDCG@20 from (UTC)", "Users", *overall["scores"]], rows)]
    scored = [period for period in periods if period.users]
    for name, lift in overall["lift"].items():
        ahead = sum(each.scores[name][NDCG] > each.scores[each.lift[name]["baseline"]][NDCG] for each in scored)
        lines.append(f"{name}'s lift is {describe_lift(lift)}; it leads in {ahead} of {len(scored)} periods.")
    return "\n".join(lines)
