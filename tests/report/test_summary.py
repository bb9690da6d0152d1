import pytest

from distrib.report.charts import GREY
from distrib.report.elements import mean_cell
from distrib.report.estimates import Mean
from distrib.report.summary import Lift, Period, Standing, summarize


def lift(value, reach=0.02):
    return Lift("popular", value, [value - reach, value + reach])


def periods(*lifts):
    return [Period(None, None, {"m": Mean(0.1 * (1 + each), 0), "popular": Mean(0.1, 0)}, lift(each)) for each in lifts]


@pytest.mark.parametrize(
    ("overall", "by_period", "headline"),
    [
        (lift(0.2), periods(0.3, -0.01, 0.3, 0.2), "Ship m"),
        (lift(0.2), None, "Ship m"),
        (lift(0.025, 0.01), periods(0.02, 0.03), "m gains little over popular"),
        (lift(0.2, 0.3), periods(0.2, 0.2), "The data cannot tell whether m beats popular"),
        (lift(-0.2), periods(-0.2, -0.2), "popular beats m"),
        (lift(0.2), periods(0.2), "m leads, in one period only"),
        (lift(0.2), periods(0.9, -0.01, -0.01, 0.01), "m's lead does not hold across periods"),
        (lift(0.2), periods(0.4, 0.4, 0.4, -0.4), "m's lead has not held"),
        (Lift("popular", None, None), None, "There is too little to judge by"),
    ],
)
def test_only_a_clear_large_and_lasting_lift_ships(overall, by_period, headline):
    record = Standing("m", overall, by_period, {"m": 0.3, "popular": 0.2}, {"m": GREY, "popular": GREY}, 20)
    summary = summarize(record, "")
    assert (summary.headline, summary.is_clear) == (headline, headline.startswith("Ship"))


def test_an_interval_stays_in_its_metrics_range():
    assert mean_cell(Mean(0.9, 0.3, (0, 1)), 1).note == "0.6 to 1.0"
    assert mean_cell(Mean(0.5, 0.3, (0, 1)), 1).note == "± 0.3"
