"""The losses of pre-training and fine-tuning. The terms of each are means over the same things, with one count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from samestep.tasks.series.closed_form.mix import Mix
from samestep.tasks.series.closed_form.ridge import SMOOTHING
from samestep.tasks.series.data import Batch
from samestep.tasks.series.signals import Visible


class Reconstructs(Protocol):
    def see(self, data: Tensor, masks: Tensor, lengths: Tensor) -> Visible: ...
    def reconstruct(self, window: Visible) -> tuple[Tensor, Tensor]: ...
    def squared_error(self, reconstructed: Tensor, batch: Batch) -> Tensor: ...


class HasHeads(Protocol):
    mix: Mix | None

    def batch_heads(self, batch: Batch) -> dict[str, Tensor]: ...


@dataclass
class Reconstruction:
    """The masked values' squared error. An auxiliary loss predicts a filter bank's features of the unmasked window.

    Reconstruction alone rewards local detail, and on small data sets does not teach an encoder to tell windows apart.
    """

    feature_weight: float

    def terms(self, model: Reconstructs, batch: Batch) -> dict[str, Tensor]:
        reconstructed, features = model.reconstruct(model.see(batch["values"], batch["masks"], batch["lengths"]))
        count = batch["masks"].sum().clamp(min=1)
        masked = model.squared_error(reconstructed, batch) / count
        if "features" not in batch:
            return {"loss": masked}
        weights = batch["masks"].sum((1, 2)) * batch["described"]  # a window counts once for each masked value
        feature = ((features - batch["features"]).square().mean(1) * weights).sum() / count
        return {"loss": masked + self.feature_weight * feature, "masked_loss": masked, "feature_loss": feature}

    def count(self, batch: Batch) -> dict[str, float]:
        return {"loss": float(batch["masks"].sum())}


class Supervised(nn.Module):
    """Cross-entropy under the class weights, or the squared error of the standardised target.

    Each side of the model has its own term. Under a shared loss, the fixed heads would fit a few dozen labels at once
    and leave the encoder nothing to learn from.
    """

    class_weights: Tensor

    def __init__(self, class_weights: Sequence[float]) -> None:
        super().__init__()
        self.host_class_weights = torch.tensor(class_weights)  # to count without synchronising
        self.register_buffer("class_weights", self.host_class_weights.clone(), persistent=False)
        self.is_weighing = False  # whether the held-out windows train the mix, and not the transformer

    def terms(self, model: HasHeads, batch: Batch) -> dict[str, Tensor]:
        weights, heads = self._weights(batch), model.batch_heads(batch)
        shares = weights / weights.sum()
        if model.mix is None or "held" not in batch:
            return {f"{name}_loss": (_errors(each, batch) * shares).sum() for name, each in heads.items()}
        mixed = _errors(model.mix(heads["encoder"].detach(), heads["fixed"]), batch) + model.mix.prior_loss()
        held, weighs = batch["held"] & self.is_weighing, batch["weighs"] & self.is_weighing
        return {
            "encoder_loss": (_errors(heads["encoder"], batch) * shares * ~held).sum(),
            "mix_loss": (mixed * shares * weighs).sum(),
        }

    def count(self, batch: Batch) -> dict[str, float]:
        return {"loss": float(self._weights(batch).sum())}

    def _weights(self, batch: Batch) -> Tensor:
        if "targets" in batch:
            return torch.ones_like(batch["targets"])
        labels = batch["labels"]
        return (self.host_class_weights if labels.is_cpu else self.class_weights)[labels]


def _errors(outputs: Tensor, batch: Batch) -> Tensor:
    if "targets" in batch:
        return mse_loss(outputs[:, 0], batch["targets"], reduction="none")
    return cross_entropy(outputs, batch["labels"], reduction="none", label_smoothing=SMOOTHING)
