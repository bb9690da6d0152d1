"""The options of `popshift backtest`."""

from dataclasses import dataclass

from distrib.options import option
from distrib.runs.options import TrainOptions

AGAINST = (
    "The system that the verdict is against, in place of the best baseline. "
    "Users for whom it has no list are scored apart."
)
VALUE = "A column of the catalogue, such as price. The page then shows the value of the hits beside their number."


@dataclass(kw_only=True)
class BacktestOptions:
    """Score methods and baselines on a log's last periods, each period before it is learnt. It resumes.

    It also takes the options of `popshift train` and of reading a log, such as repeats=true or method.dim=32.

    Examples:
      popshift backtest data=events.csv out=backtests/first
      popshift backtest data=events.csv out=backtests/weekly methods=[robust,invcf] seeds=3 periods=12 every=7d
      popshift backtest data=events.csv out=backtests/als every=7d "recommendations={als:als/*.parquet}" against=als
    """

    data: str = option("The log, with times: a file, a folder or a glob, local or s3://.")
    out: str = option("The folder for report.html, metrics.json and scores.csv.")
    methods: list[str] = option("The methods to compare. The baselines are always scored.", ["robust"])
    seeds: int = option("Walks for each method, with seeds that count up from `seed`.", 1, minimum=1, maximum=100)
    periods: int | None = option(
        "How many periods to score; by default up to 8, or all that fit after `start`.", None, minimum=1
    )
    every: str | None = option("A period's length, such as 6h or 7d. By default it is taken from the log.", None)
    start: str | None = option("When the first scored period begins. By default the last one ends with the log.", None)
    recommendations: dict[str, str] | None = option(
        "Other systems' lists, as {NAME:GLOB}. Each period takes the latest file whose name has a date up to its "
        "start. Without dates, there must be one file for each period, in the order of their names.",
        None,
    )
    against: str | None = option(AGAINST, None)
    value: str | None = option(VALUE, None)
    overwrite: bool = option("Replace another backtest in `out`, once the new one is whole.", False)


@dataclass(frozen=True)
class Backtest:
    options: BacktestOptions
    trainings: list[TrainOptions]  # one for each method

    @property
    def seeds(self) -> range:
        first = self.trainings[0].seed
        return range(first, first + self.options.seeds)
