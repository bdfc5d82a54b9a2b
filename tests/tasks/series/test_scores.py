import numpy as np
import pytest

from samestep.tasks.common.figures import confusion_image
from samestep.tasks.series.evaluation import plots
from samestep.tasks.series.evaluation.metrics import class_scores, regression_scores

# Class 1 is predicted and never occurs, and the model lacks class 3.
TRUTH = np.array([0, 0, 2, 2, 3])
PROBABILITIES = np.array([[8, 1, 1], [2, 7, 1], [2, 2, 6], [1, 1, 8], [5, 2, 3]]) / 10


def test_an_absent_class_is_passed_over_and_an_unknown_one_is_a_mistake():
    chance = (2 * 2 + 2 * 2) / 25
    expected = {
        "accuracy": 3 / 5,
        "balanced_accuracy": (1 / 2 + 1 + 0) / 3,
        "macro_f1": (1 / 2 + 0 + 1 + 0) / 4,
        "kappa": (3 / 5 - chance) / (1 - chance),
        "auroc": (4.5 / 6 + 1 + 0.5) / 3,
    }
    assert class_scores(TRUTH, PROBABILITIES) == pytest.approx(expected)


def test_the_auroc_of_two_classes_is_the_share_of_pairs_in_the_right_order():
    second = np.array([0.1, 0.4, 0.35, 0.8])
    assert class_scores(np.array([0, 0, 1, 1]), np.c_[1 - second, second])["auroc"] == pytest.approx(3 / 4)


def test_a_score_that_is_undefined_is_nan():
    one_class = class_scores(np.zeros(5, int), np.full((5, 2), 0.5))
    assert np.isnan([one_class["auroc"], one_class["kappa"]]).all()
    assert np.isnan(class_scores(TRUTH, PROBABILITIES * np.nan)["auroc"])
    assert np.isnan(regression_scores(np.ones(3), np.arange(3.0))["r2"])
    assert np.isnan(regression_scores(np.arange(3.0), np.full(3, np.nan))["mae"])


@pytest.mark.filterwarnings("error")
def test_any_name_and_any_missing_value_can_be_drawn():
    names = ["$5_$10 bill", "_", "\N{CJK UNIFIED IDEOGRAPH-732B}", "d"]
    signal = np.array([[np.nan] * 3, [1, 1, 1], [0, np.nan, 2.0]])
    images = [
        confusion_image({"windows": (TRUTH, PROBABILITIES.argmax(1))}, names),
        plots.bars_image(dict.fromkeys(names, 0.5), "accuracy"),
        plots.reconstruction_image([[signal, signal + 1, np.eye(3)]], names),
        plots.scatter_image(np.ones(2), np.array([1, np.nan])),
    ]
    assert all(np.ptp(np.asarray(each)) > 200 for each in images)
