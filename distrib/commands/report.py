"""`popshift report`."""

from dataclasses import dataclass

import pyarrow as pa
from pyarrow import csv

from distrib import files
from distrib.commands.printing import say
from distrib.data import spreadsheet
from distrib.errors import UserError
from distrib.evaluation.external import served_users
from distrib.jobs.backtest_options import AGAINST, VALUE
from distrib.options import option
from distrib.parallel.world import join
from distrib.report import comparison, walks
from distrib.report.candidates import candidates_of, named_against, open_runs
from distrib.report.page import Page
from distrib.report.scope import Against, Scope

_MOST_DIALS = 33


@dataclass(kw_only=True)
class ReportOptions:
    """Compare runs, other systems' lists and the baselines in one self-contained HTML page, with a CSV beside it.

    Runs that differ only in their seeds count as one model. An updated run shows its chain of nights.

    Examples:
      popshift report runs=[runs/invcf,runs/tide] recommendations=[als.parquet] against=als out=report.html
      popshift report runs=[runs/tuesday] out=nights.html
      popshift report runs=[runs/invcf] out=dial.svg
    """

    runs: list[str] = option("The runs' folders.", [])
    recommendations: list[str] = option("Files of other systems' lists, as `popshift evaluate` takes them.", [])
    against: str | None = option(f"{AGAINST} Name it by its file or its run.", None)
    value: str | None = option(VALUE, None)
    data: str | None = option("The dataset; needed only without runs.", None)
    out: str = option("The page, FILE.html; or FILE.svg for the dial's trade-off alone.")
    split: str = option(
        "What the verdict rests on: test (the mean of the test sets), one test set by name, or valid, "
        "which uses no test row.",
        "test",
    )
    k: int = option("The length of list to score.", 20, minimum=1, maximum=1000)
    dials: list[float] = option(
        "The values of popularity= to try.", [-1.5, -1, -0.5, 0, 0.5, 1, 1.5], minimum=-4, maximum=4
    )
    max_users: int = option("Score a fixed sample of a split that has more users than this.", 100_000, minimum=2)
    device: str = option("Where to score.", "auto", choices=("auto", "cpu", "cuda"))
    overwrite: bool = option("Replace `out` if it exists.", False)


def report(options: ReportOptions) -> files.Location:
    out = files.location_of(options.out)
    if out.suffix.lower() not in (".html", ".htm", ".svg"):
        raise UserError(f"out={options.out} must end in .html, or in .svg for the dial's plot alone")
    if len(options.dials) > _MOST_DIALS:
        raise UserError(f"dials= has {len(options.dials)} values; the limit is {_MOST_DIALS}")
    is_page = out.suffix.lower() != ".svg"
    output = files.Output(out, "report", options.overwrite, options.recommendations)
    # The CSV goes with its page, so one that an earlier report left behind gives way.
    beside = out.parent / f"{out.name.removesuffix(out.suffix)}.scores.csv"
    scores = files.Output(beside, "report", True, options.recommendations)

    def save(page: Page, table: pa.Table) -> str:
        sink = pa.BufferOutputStream()
        csv.write_csv(spreadsheet.escaped(table, every_sign=True)[0], sink)
        output.write(page.html())
        scores.write(sink.getvalue().to_pybytes())
        return page.summary.text

    with join(options.device) as world:
        for each in (output, scores) if is_page else (output,):
            world.on_first(each.check)
        runs = open_runs(options.runs, options.recommendations, options.data)
        if any(run.manifest.updated_from for run in runs):
            if options.recommendations or options.against or options.value or not is_page:
                raise UserError(
                    "an updated run's report is a page of its own nights, with no other lists, against=, value= or dial"
                )
            run = walks.latest_of_chain(runs)
            say(world.on_first(lambda: save(walks.nights_page(run), walks.nights_table(run))))
        else:
            dataset, candidates = candidates_of(runs, options.recommendations, options.data)
            against = None
            if options.against:
                rival = named_against(options.against, candidates)
                against = Against(
                    rival.name,
                    world.on_first(lambda: served_users(rival.file, dataset) if rival.file else None, patient=True),
                )
            scope = Scope(dataset, options.split, options.k, options.max_users, candidates, against, options.value)
            if is_page:
                evidence = comparison.gather_evidence(candidates, scope, options.dials, world)
                table = comparison.scores_table(evidence)
                say(world.on_first(lambda: save(comparison.comparison_page(evidence), table), patient=True))
            else:
                plot = comparison.dial_plot(candidates, scope, options.dials, world)
                world.on_first(lambda: output.write(plot.encode(errors="replace")))
    say(f"Wrote {out}" + f" and {beside.name}" * is_page)
    return out
