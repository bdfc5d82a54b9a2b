"""Intervals, against scipy and against simulations in which the truth is known."""

import numpy as np
import pytest
from scipy import stats

from samestep.utils.uncertainty import SHARE, Uncertainty, describe_scores, difference


def mean_of(values, examples="", **details):
    uncertainty = Uncertainty(examples)
    uncertainty.add_mean("score", values, **details)
    return uncertainty.estimates().get("score")


@pytest.mark.parametrize("right", [0, 13, 20])
def test_a_share_of_independent_examples_has_wilsons_interval(right):
    expected = stats.binomtest(right, 20).proportion_ci(method="wilson")
    found = mean_of(np.arange(20) < right, limits=SHARE)
    assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_a_mean_has_students_interval_over_its_groups():
    values = np.random.default_rng(0).normal(size=(6, 50)) + np.arange(6)[:, None]
    expected = stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    groups = np.repeat(list("abcdef"), 50)
    found = mean_of(values.ravel(), groups=groups)
    uncertainty = Uncertainty()
    uncertainty.add_statistics(lambda kept: {"score": values.ravel()[kept].mean()}, groups)
    assert (found.low, found.high) == pytest.approx(tuple(expected))
    assert uncertainty.estimates()["score"][:3] == pytest.approx(found[:3])


@pytest.mark.parametrize("people", [4, 30])
def test_the_interval_covers_the_accuracy_of_new_people_95_times_in_100(people):
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        groups = np.repeat(np.arange(people), random.integers(10, 60, people))
        found = mean_of(random.random(len(groups)) < random.beta(8, 2, people)[groups], groups=groups, limits=SHARE)
        covered.append(found.low <= 0.8 <= found.high)
    assert 0.92 <= np.mean(covered) <= 0.995


def test_a_single_group_gives_no_interval():
    assert mean_of([1, 0, 1], groups=[7, 7, 7]) is None


def test_a_difference_on_the_same_examples_is_paired():
    random = np.random.default_rng(0)
    first = random.normal(size=80)
    second = first + 0.1 + 0.1 * random.normal(size=80)
    paired = difference(mean_of(first), mean_of(second))
    assert (paired.low, paired.high) == pytest.approx(tuple(stats.ttest_rel(second, first).confidence_interval()))
    assert paired.is_paired and paired.is_more_than_noise
    apart = difference(mean_of(first), mean_of(second, "other examples"))
    assert (apart.low, apart.high) == pytest.approx(tuple(stats.ttest_ind(second, first).confidence_interval()), 0.03)
    assert not apart.is_paired and not apart.is_more_than_noise


def test_a_summary_gives_each_score_with_its_interval_and_chance():
    uncertainty = Uncertainty()
    uncertainty.add_mean("top1", np.arange(20) < 13, limits=SHARE, chance=0.025)
    numbers = {"test/loss": 1.5, "test/top1": 0.65, **uncertainty.numbers("test/")}
    lines = ["test/loss 1.5", "test/top1 0.65  (95% interval 0.4329 to 0.8188; chance 0.025)"]
    assert describe_scores(numbers, "test/") == lines
