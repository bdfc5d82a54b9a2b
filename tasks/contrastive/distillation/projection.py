"""The linear map from a new tower's features to a teacher's embeddings, in closed form."""

import numpy as np
import torch
from torch import Tensor, nn

_PENALTIES = np.logspace(-6, 1, 15).tolist()  # as shares of the features' mean variance


@torch.no_grad()
def fit_projection(head: nn.Linear, features: Tensor, targets: Tensor) -> None:
    """Ridge regression, with the penalty that generalised cross-validation chooses. Both have a row for each input."""
    features, targets = features.double(), targets.double()
    feature_mean, target_mean = features.mean(0), targets.mean(0)
    left, singular, right = torch.linalg.svd(features - feature_mean, full_matrices=False)
    centred, squares = targets - target_mean, singular.square()
    along = left.T @ centred  # [components, the teacher's width]
    unreachable = (centred - left @ along).square().sum()
    scale = float(squares.mean()) or 1.0

    def error(penalty: float) -> float:
        kept = squares / (squares + penalty)
        residual = unreachable + ((1 - kept)[:, None] * along).square().sum()
        return float(residual / (len(features) - 1 - kept.sum()).clamp(min=1e-9) ** 2)

    penalty = min((scale * each for each in _PENALTIES), key=error)
    weights = right.T @ ((singular / (squares + penalty))[:, None] * along)
    head.weight.copy_(weights.T)
    head.bias.copy_(target_mean - feature_mean @ weights)
