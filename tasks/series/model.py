"""The models: one reconstructs masked values, and the others classify or regress. They share the encoder.

All take a batch from the engine, or plain tensors: `model(data, masks, lengths)`, where `data` is
[batch, channels, time] in the recordings' own units with NaN for a missing value, and `masks` is 1 where masked.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from samestep.engine import Evaluation
from samestep.engine.toolkit import save_weights
from samestep.readers.series.signal.recording import Array
from samestep.tasks.common.objective import Objective, with_total
from samestep.tasks.series.closed_form.filter_bank import FilterBank
from samestep.tasks.series.closed_form.fixed_heads import FixedHeads, pretrained_features
from samestep.tasks.series.closed_form.mix import Mix
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.data import FEATURES, Batch
from samestep.tasks.series.encoder import PatchTransformer, pooled
from samestep.tasks.series.evaluation.plots import reconstruction_image
from samestep.tasks.series.evaluation.scoring import (
    CLASSIFIER_SCORES,
    REGRESSOR_DIRECTIONS,
    score_classes,
    score_reconstructions,
    score_targets,
)
from samestep.tasks.series.inference.applying import Per, over_arrays
from samestep.tasks.series.objectives import Reconstruction, Supervised
from samestep.tasks.series.signals import Scaling, Visible, visible
from samestep.utils.errors import UserError

_SHOWN = 3  # windows in the image of reconstructions
_ENCODER_SHARE, _BANK_SHARE = 0.5, 1.5  # in a model with a filter bank


class SeriesModel(nn.Module):
    starts_trained: bool
    objective: Objective[Any]
    is_verified = True
    stays_sharded = True

    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.card = config  # transformers' models own the name `config`
        self.scaling = Scaling(config.mean, config.std)
        self.encoder = PatchTransformer(config, dropout)

    def see(self, data: Any, masks: Any = None, lengths: Any = None) -> Visible:
        """From tensors or NumPy arrays."""
        tensor = partial(torch.as_tensor, device=self.scaling.mean.device)
        data = tensor(data if isinstance(data, Tensor) else np.array(data, np.float32))  # torch takes not every view
        if data.ndim != 3 or data.shape[1] != len(self.card.channels):
            raise UserError(
                f"The model takes [batch, {len(self.card.channels)} channels, time], not {list(data.shape)}."
            )
        lengths = torch.full((len(data),), data.shape[2], device=data.device) if lengths is None else tensor(lengths)
        extra = (0, -data.shape[2] % self.card.patch)
        return visible(pad(self.scaling(data), extra), lengths, None if masks is None else pad(tensor(masks), extra))

    def embeddings(self, data: Tensor, lengths: Tensor | None = None) -> Tensor:
        """[batch, 2 * width]: the mean and maximum of each window's tokens."""
        return pooled(*self.encoder(self.see(data, lengths=lengths)))

    def embed(
        self,
        data: Any,
        per: Per = "recording",
        rate: float | None = None,
        preprocess: bool = True,
        scale: float | None = None,
    ) -> Array:
        """As `samestep embed`, for an array of [channels, time] or a batch of them: filtered, cut and averaged."""
        return over_arrays(self.embeddings, self.card, data, per, rate, preprocess, scale)

    def count(self, batch: Batch) -> Mapping[str, float]:
        return self.objective.count(batch)

    def count_work(self, batch: Batch) -> dict[str, int]:
        """A token is one patch of all channels."""
        return {"tokens": int((batch["lengths"] / self.card.patch).ceil().sum())}

    def export(self, folder: Path) -> None:
        save_weights(self, folder)
        self.card.write(folder)


class MaskedAutoencoder(SeriesModel):
    metric_directions: Mapping[str, Literal["min", "max"]] = {"loss": "min", "interpolation_loss": "min"}
    metric_names = tuple(metric_directions)

    def __init__(self, config: ModelConfig, dropout: float = 0.0, feature_weight: float = 0.0) -> None:
        super().__init__(config, dropout)
        self.head = nn.Linear(config.width, len(config.channels) * config.patch)
        # How far to trust a straight line across a gap: much for slow signals, and not at all for rhythms.
        self.trust = nn.Parameter(torch.full((len(config.channels),), 0.5))
        self.feature_head = nn.Linear(2 * config.width, FEATURES)
        self.objective = Reconstruction(feature_weight)
        self.for_fixed_heads = pretrained_features(config)  # only fine-tuning uses them

    def forward(self, data: Batch | Tensor, masks: Tensor | None = None, lengths: Tensor | None = None) -> Any:
        """For tensors, the reconstructed signal in the units of `data`."""
        if not isinstance(data, Mapping):
            return self.scaling.undo(self.reconstruct(self.see(data, masks, lengths))[0])[..., : data.shape[2]]
        return with_total(self.objective.terms(self, data))

    def reconstruct(self, window: Visible) -> tuple[Tensor, Tensor]:
        """The normalised signal, and the features."""
        tokens, present = self.encoder(window)
        signal = self.head(tokens).unflatten(2, (-1, self.card.patch)).transpose(1, 2).flatten(2)
        return signal + self.trust[:, None] * window.values, self.feature_head(pooled(tokens, present))

    def squared_error(self, reconstructed: Tensor, batch: Batch) -> Tensor:
        """Summed over the masked values. Masks never cover padding or missing values."""
        return self._squares(reconstructed, batch).sum()

    def _squares(self, reconstructed: Tensor, batch: Batch) -> Tensor:
        return torch.where(batch["masks"], reconstructed - self.scaling(batch["values"]), 0).square()

    def evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        """`interpolation_loss` is the baseline: what linear interpolation across each gap scores."""
        sums = []
        shown: list[list[Array]] = []
        for batch in evaluation:
            window = self.see(batch["values"], batch["masks"], batch["lengths"])
            reconstructed, _ = self.reconstruct(window)
            errors = [self._squares(each, batch).sum((1, 2)) for each in (reconstructed, window.values)]
            sums.append(torch.stack([*errors, batch["masks"].sum((1, 2))], 1).float())
            if evaluation.is_main and len(shown) < _SHOWN:
                parts = (batch["values"], self.scaling.undo(reconstructed), batch["masks"])
                for row, length in enumerate(batch["lengths"][: _SHOWN - len(shown)].tolist()):
                    shown.append([each[row, :, :length].float().cpu().numpy() for each in parts])
        scores = score_reconstructions(sums, evaluation)
        if shown:
            name, channels = f"{evaluation.split}_rebuilt", self.card.channels
            evaluation.report(lambda: evaluation.logger.log_image(name, reconstruction_image(shown, channels)))
        return scores


class Classifier(SeriesModel):
    """The transformer's head, mixed with the fixed heads if the config lists `features`.

    A saved model may have `bank` and `bank_head` in their place.
    """

    metric_directions: Mapping[str, Literal["min", "max"]] = {"loss": "min", **dict.fromkeys(CLASSIFIER_SCORES, "max")}
    metric_names = tuple(metric_directions)
    objective: Supervised

    def __init__(
        self, config: ModelConfig, dropout: float = 0.0, class_weights: Sequence[float] = (), frozen_steps: int = 0
    ):
        super().__init__(config, dropout)
        classes = config.outputs
        self.head = nn.Linear(2 * config.width, classes)
        has_bank = config.landmarks and not config.features
        self.bank = FilterBank(len(config.channels), config.bank_length, config.landmarks) if has_bank else None
        self.bank_head = nn.Linear(config.landmarks, classes, bias=False) if has_bank else None
        self.mix = Mix(FixedHeads(config)) if config.features else None
        for head in filter(None, (self.head, self.bank_head)):
            nn.init.zeros_(head.weight)
        self.objective = Supervised(class_weights or [1.0] * classes)
        self.frozen_steps, self.frozen = frozen_steps, False
        self.refitted_card = config  # goes with `mix.refitted`

    def export(self, folder: Path) -> None:
        with self._as_saved():
            super().export(folder)

    @contextmanager
    def _as_saved(self) -> Iterator[None]:
        """With the refitted heads, if there are any. Training and validation never see those."""
        if self.mix is None or self.mix.refitted is None:
            yield
            return
        validated = (self.card, self.mix.fixed, self.mix.refitted)
        self.card, self.mix.fixed, self.mix.refitted = self.refitted_card, self.mix.refitted, None
        try:
            yield
        finally:
            self.card, self.mix.fixed, self.mix.refitted = validated

    def forward(self, data: Batch | Tensor, masks: Tensor | None = None, lengths: Tensor | None = None) -> Any:
        """For tensors, the logits of `card.classes`, or a regressor's values in the target's own units."""
        if isinstance(data, Mapping):
            return with_total(self.objective.terms(self, data))
        outputs = self.combined(self.heads(self.see(data, masks, lengths)))
        if not self.card.target:
            return outputs
        mean, std = self.card.target
        return outputs[:, 0] * std + mean

    def heads(self, window: Visible, fixed: Tensor | None = None) -> Batch:
        """Each side's output. `fixed` is that of the fixed heads or the bank, where it was computed beforehand."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frozen):
            summary = pooled(*self.encoder(window))
        logits = {"encoder": self.head(summary)}
        if self.bank is not None and self.bank_head is not None:
            fixed = self.bank(window.values, window.inside) if fixed is None else fixed
            logits["bank"] = self.bank_head(fixed.to(window.values.dtype))
        if self.mix is not None:
            logits["fixed"] = self.mix.fixed(window) if fixed is None else fixed
        return logits

    def bank_output(self, data: Tensor, lengths: Tensor) -> Tensor:
        assert self.bank is not None
        window = self.see(data, lengths=lengths)
        return self.bank.forward(window.values, window.inside)

    def predictions(self, data: Tensor, lengths: Tensor | None = None) -> Tensor:
        """[batch, classes] of probabilities, or a regressor's [batch, 1]."""
        outputs: Tensor = self(data, lengths=lengths)
        return outputs[:, None] if self.card.target else outputs.softmax(1)

    def predict(
        self,
        data: Any,
        per: Per = "recording",
        rate: float | None = None,
        preprocess: bool = True,
        scale: float | None = None,
    ) -> Array:
        """As `samestep predict`, for an array of [channels, time] or a batch of them: filtered, cut and averaged."""
        found = over_arrays(self.predictions, self.card, data, per, rate, preprocess, scale)
        return found[..., 0] if self.card.target else found

    def batch_heads(self, batch: Batch) -> dict[str, Tensor]:
        window, fixed = self.see(batch["values"], lengths=batch["lengths"]), batch.get("fixed")
        if self.mix is not None and fixed is None and not self.training:
            fixed = self.mix.remembered(window)
        return self.heads(window, fixed)

    def combined(self, heads: dict[str, Tensor]) -> Tensor:
        if self.mix is not None:
            return self.mix(heads["encoder"], heads["fixed"])  # type: ignore[no-any-return]
        return _ENCODER_SHARE * heads["encoder"] + _BANK_SHARE * heads["bank"] if "bank" in heads else heads["encoder"]

    def begin_step(self, step: int, total: int) -> None:
        self.frozen = step <= self.frozen_steps
        self.objective.is_weighing = self.mix is not None and step <= self.mix.steps

    def evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        """A checkpoint is tested as the model that would be saved from it."""
        with self._as_saved() if evaluation.split.startswith("test") else nullcontext():
            return self._score(map(self.batch_heads, evaluation), evaluation)

    def _score(self, outputs: Iterator[Batch], evaluation: Evaluation) -> dict[str, float]:
        parts = []
        for heads in outputs:
            sides = [heads[name].float() for name in ("encoder", "fixed") if name in heads]
            parts.append(torch.stack([self.combined(heads).float(), *sides], 1).log_softmax(2))
        return score_classes(parts, evaluation)


class Regressor(Classifier):
    """The same heads with one output each, trained on the squared error of the standardised target."""

    metric_directions = REGRESSOR_DIRECTIONS
    metric_names = tuple(metric_directions)

    def _score(self, outputs: Iterator[Batch], evaluation: Evaluation) -> dict[str, float]:
        return score_targets([self.combined(heads).float() for heads in outputs], evaluation)
