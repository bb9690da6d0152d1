"""`popshift report`."""

from dataclasses import dataclass

from distrib import console, files
from distrib.commands.printing import say
from distrib.errors import UserError
from distrib.options import option
from distrib.parallel.world import World, join
from distrib.report import charts, measure, model_sections, page
from distrib.report.candidates import Candidate, open_candidates
from distrib.report.measure import Scope
from distrib.report.parts import Evidence
from distrib.report.verdict import decide

_MOST_DIALS = 33


@dataclass(kw_only=True)
class ReportOptions:
    """Compare runs, other systems' lists and `popular` on one dataset, in one self-contained HTML page.

    Examples:
      popshift report runs=[runs/invcf,runs/tide] recommendations=[als.parquet] out=report.html
      popshift report runs=[runs/invcf] out=dial.svg
    """

    runs: list[str] = option("The runs' folders.", [])
    recommendations: list[str] = option("Files of other systems' lists, as `popshift evaluate` takes them.", [])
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
    write = {".html": _write_page, ".htm": _write_page, ".svg": _write_dial}.get(out.suffix.lower())
    if write is None:
        raise UserError(f"out={options.out} must end in .html, or in .svg for the dial's plot alone")
    if len(options.dials) > _MOST_DIALS:
        raise UserError(f"dials= has {len(options.dials)} values; the limit is {_MOST_DIALS}")
    with join(options.device) as world:
        output = files.Output(out, "report", options.overwrite, options.recommendations)
        world.on_first(output.check)
        dataset, candidates = open_candidates(options.runs, options.recommendations, options.data)
        write(output, candidates, Scope(dataset, options.split, options.k, options.max_users), options, world)
    say(f"Wrote {out}")
    return out


def _write_page(
    out: files.Output, candidates: list[Candidate], scope: Scope, options: ReportOptions, world: World
) -> None:
    measured = {}
    with console.progress("Scoring", len(candidates), "candidate") as bar:
        # Files go first, so that a bad one is refused before the long work.
        for candidate in sorted(candidates, key=lambda each: each.file is None):
            measured[candidate.name] = measure.measure(candidate, scope, options.dials, world)
            bar.update()
    evidence = Evidence(scope, [measured[candidate.name] for candidate in candidates])
    verdict = decide(evidence)
    world.on_first(lambda: _save(out, page.render(evidence, verdict)), patient=True)
    say("\n".join([f"{verdict.headline}.", verdict.reason, verdict.basis, *verdict.notes]))


def _write_dial(
    out: files.Output, candidates: list[Candidate], scope: Scope, options: ReportOptions, world: World
) -> None:
    trained = [each for each in candidates if each.run and not each.is_popular]
    if not trained or options.recommendations:
        raise UserError("only a trained run has a dial to plot; for the rest, write an .html page")
    evidence = Evidence(scope, [measure.measure_dial(each, scope, options.dials, world) for each in trained])
    text = charts.standalone(model_sections.dial_charts(evidence), model_sections.dial_basis(evidence))
    world.on_first(lambda: _save(out, text))


def _save(out: files.Output, text: str) -> None:
    # A folder's name need not be valid UTF-8.
    out.write(text.encode(errors="replace"))
