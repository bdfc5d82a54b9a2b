"""Kernel ridge regression, its exact predictions for held-out CV groups, and the weights of several such heads.

A CV group is held out together: a person, a recording or a stretch of time. All of this is float64, on the host.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize_scalar, nnls
from torch import Tensor
from torch.nn.functional import cross_entropy

SMOOTHING = 0.1  # of the labels, in every cross-entropy
PENALTIES = torch.logspace(-3, 2.5, 12, dtype=torch.float64)  # relative to the kernel's variance
USUAL_PENALTY, USUAL_SCALE = 2, 5.0  # where nothing can be held out. The first is an index.
_SHARPNESS = 4  # a head's prior weight is its held-out error to the power of minus this
_PRIOR_EXAMPLES = 10  # how many independent examples that prior is worth
_SCALES = (1.0, 30.0)


@dataclass(frozen=True)
class Sample:
    """What the heads are fitted to, with a row for each window."""

    targets: Tensor  # [windows, outputs]: one-hot classes, or the standardised target
    weights: Tensor  # with a mean of 1
    cv_groups: Tensor
    folds: Tensor  # a few sets of CV groups, for the heads that must be fitted again to hold one out
    groups: Tensor  # --group, by number

    def select(self, rows: Tensor) -> "Sample":
        return Sample(*(each[rows] for each in vars(self).values()))

    @property
    def judged(self) -> Tensor:
        """The weights of the windows that can be predicted without their CV group, and 0 for the others."""
        return self.weights * in_several_cv_groups(self.targets.argmax(1), self.cv_groups)

    def error(self, predictions: Tensor) -> Tensor:
        """The mean squared error of each of [..., windows, outputs]."""
        judged = self.judged
        return (predictions - self.targets).square().sum(-1) @ judged / judged.sum()

    def score(self, predictions: Tensor) -> Tensor:
        """The same for the accuracy under the weights, or for a target's R²."""
        if self.targets.shape[1] == 1:
            return 1 - self.error(predictions) / self.error(self.targets.mean(0)).clamp(min=1e-9)
        return (predictions.argmax(-1) == self.targets.argmax(1)).double() @ self.judged / self.judged.sum()


def in_several_cv_groups(labels: Tensor, cv_groups: Tensor) -> Tensor:
    """For each window, whether its class also occurs in another CV group."""
    pairs = torch.unique(labels * (cv_groups.max() + 1) + cv_groups)
    return torch.bincount(pairs // (cv_groups.max() + 1))[labels] > 1


def independent_examples(cv_groups: Tensor) -> float:
    """Roughly what these windows are worth as evidence, since those of one CV group resemble each other."""
    counts = torch.bincount(cv_groups)
    return float(torch.minimum(counts, 2 * counts.sqrt()).sum())


class Ridge:
    """Weighted least squares with a free intercept, at all of the PENALTIES from one eigendecomposition."""

    def __init__(self, kernel: Tensor, targets: Tensor, weights: Tensor) -> None:
        self.kernel, self.targets, self.roots = kernel, targets, weights.sqrt()
        self.shares = weights / weights.sum()
        means = kernel @ self.shares
        centred = kernel - means - means[:, None] + means @ self.shares
        variances, vectors = torch.linalg.eigh(self.roots[:, None] * centred * self.roots)
        self.penalties = PENALTIES * variances.mean().clamp(min=1e-9)
        # Without the intercept's direction. With it, centring would tell each held-out CV group the others' mean.
        intercept = self.shares.sqrt()
        self.vectors = vectors - intercept[:, None] * (intercept @ vectors)
        self.gains = 1 / (variances.relu() + self.penalties[:, None])  # [penalties, windows]
        self.duals = self.vectors @ (self.gains[..., None] * (self.vectors.T @ (self.roots[:, None] * targets)))

    def solutions(self) -> tuple[Tensor, Tensor]:
        """Coefficients [penalties, windows, outputs] of the kernel, and intercepts [penalties, 1, outputs]."""
        coefficients = self.roots[:, None] * self.duals
        return coefficients, self.shares[None] @ (self.targets - self.kernel @ coefficients)

    def held_out(self, cv_groups: Tensor) -> Tensor:
        """[penalties, windows, outputs]: what a fit without each window's CV group predicts for it."""
        predictions = self.targets.repeat(len(PENALTIES), 1, 1)
        for rows in cv_groups.argsort(stable=True).split(cv_groups.unique(return_counts=True)[1].tolist()):
            own = self.vectors[rows]
            blocks = torch.stack([(own * gains) @ own.T for gains in self.gains])
            predictions[:, rows] -= torch.linalg.solve(blocks, self.duals[:, rows]) / self.roots[rows, None]
        return predictions


def mixing_weights(predictions: Sequence[Tensor], sample: Sample) -> Tensor:
    """The convex mix of the heads' held-out predictions with the least error (stacking).

    A few examples would give a mix that fits their noise, so it is drawn towards weights that depend only on each
    head's own error, as HIVE-COTE's do.
    """
    stacked, judged = torch.stack(list(predictions)), sample.judged
    errors = sample.error(stacked) + 1e-6
    prior = (-_SHARPNESS * errors.log()).softmax(0)
    residuals = ((stacked - sample.targets) * (judged / judged.sum() / errors.min()).sqrt()[:, None]).flatten(1)
    pull = math.sqrt(_PRIOR_EXAMPLES / independent_examples(sample.cv_groups[judged > 0])) * (
        torch.eye(len(prior)) - prior[:, None]
    )
    # Both terms are linear in the weights, so a row of ones finds the best ones up to a factor.
    system = torch.cat([residuals.T, pull, torch.ones(1, len(prior))]).numpy()
    weights = torch.from_numpy(nnls(system, np.eye(1, len(system), len(system) - 1)[0])[0])
    return weights / weights.sum()


def logit_scale(predictions: Tensor, sample: Sample) -> float:
    """The factor that turns held-out predictions of one-hot classes into the logits with the least cross-entropy."""
    labels, judged = sample.targets.argmax(1), sample.judged

    def loss(scale: float) -> float:
        return float(cross_entropy(scale * predictions, labels, reduction="none", label_smoothing=SMOOTHING) @ judged)

    return float(minimize_scalar(loss, bounds=_SCALES, method="bounded").x)
