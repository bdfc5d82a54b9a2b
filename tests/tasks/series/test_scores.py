import numpy as np
import pytest
from sklearn import metrics

from samestep.tasks.series.metrics import auroc, confusion, scores


def noisy_probabilities(classes, present):
    """With many ties."""
    random = np.random.default_rng(0)
    truth = random.choice(present, 200)
    counts = random.integers(1, 4, (200, classes)) + 2 * np.eye(classes + 1)[truth, :classes]
    return truth, counts / counts.sum(1, keepdims=True)


def area(truth, probabilities, label):
    return metrics.roc_auc_score(truth == label, probabilities[:, label])


def test_auroc_agrees_with_scikit_learn_for_two_classes_and_for_more():
    truth, probabilities = noisy_probabilities(2, [0, 0, 0, 1])
    assert auroc(truth, probabilities) == pytest.approx(metrics.roc_auc_score(truth, probabilities[:, 1]))
    truth, probabilities = noisy_probabilities(4, [0, 0, 1, 2, 3])
    expected = metrics.roc_auc_score(truth, probabilities, multi_class="ovr")
    assert auroc(truth, probabilities) == pytest.approx(expected)


def test_auroc_passes_over_an_absent_class_and_counts_an_unknown_one_as_chance():
    truth, probabilities = noisy_probabilities(3, [0, 2, 3])
    expected = (area(truth, probabilities, 0) + area(truth, probabilities, 2) + 0.5) / 3
    assert auroc(truth, probabilities) == pytest.approx(expected)


def test_one_class_alone_has_neither_auroc_nor_kappa():
    truth = np.zeros(5, int)
    assert np.isnan(auroc(truth, np.full((5, 2), 0.5)))
    assert np.isnan(scores(confusion(truth, truth, 2))["kappa"])
