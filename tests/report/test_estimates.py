import numpy as np
import pytest
from scipy import stats

from distrib.report.estimates import Estimate, Standings

USERS = np.arange(200)


def test_a_comparison_is_the_paired_t_test_with_bonferronis_correction():
    random = np.random.default_rng(0)
    left = random.random(200)
    right = left + random.normal(0.02, 0.1, 200)
    expected = stats.ttest_rel(left, right)
    found = Estimate.of(USERS, left).against(Estimate.of(USERS, right), comparisons=3)
    assert found.p == pytest.approx(3 * expected.pvalue) and found.p < 1
    value, reach, _ = found.difference
    assert (value - reach, value + reach) == pytest.approx(tuple(expected.confidence_interval(1 - 0.05 / 3)))


def test_a_split_counted_twice_is_no_more_evidence():
    once = Estimate.of(USERS, np.random.default_rng(1).random(200))
    assert Estimate.average([once, once]).mean().ends == pytest.approx(once.mean().ends)


def test_the_interval_of_weighted_and_overlapping_splits_agrees_with_the_bootstrap():
    random = np.random.default_rng(2)
    weights = random.lognormal(0, 0.5, (2, 600)) * [np.arange(600) < 450, np.arange(600) >= 300]
    values = weights * (random.random(600) < 0.3)
    found = Estimate.average(
        [Estimate.of(np.flatnonzero(w), v[w > 0], w[w > 0]) for v, w in zip(values, weights, strict=True)]
    ).mean()
    draws = random.multinomial(600, np.full(600, 1 / 600), 4000)
    assert found.value == pytest.approx((values.sum(1) / weights.sum(1)).mean())
    assert found.reach == pytest.approx(1.96 * (draws @ values.T / (draws @ weights.T)).mean(1).std(), rel=0.04)


@pytest.mark.parametrize(("users", "better", "clear"), [(1, 1, False), (2, 2, False), (200, 5, False), (200, 6, True)])
def test_a_few_users_decide_nothing(users, better, clear):
    nothing, some = Estimate.of(USERS[:users], np.zeros(users)), Estimate.of(USERS[:users], USERS[:users] < better)
    assert some.against(nothing, comparisons=1).is_clear == clear


def test_equal_candidates_are_seldom_told_apart():
    random = np.random.default_rng(3)
    false_alarms = sum(
        len(Standings({name: Estimate.of(USERS, random.random(200)) for name in "abcdef"}).contenders) < 6
        for _ in range(2000)
    )
    # Without the correction it is about a third.
    assert 0 < false_alarms <= 0.06 * 2000
