"""The heads that are fitted in closed form before the first step: kernel ridge regression on fixed features."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from samestep.engine.toolkit import full_float32
from samestep.tasks.series.closed_form.evoked import Epochs, Waveforms, Xdawn
from samestep.tasks.series.closed_form.filter_bank import Filters, Slopes
from samestep.tasks.series.closed_form.ridge import (
    PENALTIES,
    USUAL_PENALTY,
    USUAL_SCALE,
    Ridge,
    Sample,
    logit_scale,
    mixing_weights,
)
from samestep.tasks.series.closed_form.spatial import Covariances, RelativeSpectra, Spatial, Spectra
from samestep.tasks.series.closed_form.within import SYMMETRIC, Rhythms, Symmetric, WithinGroups, has_sides
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.signals import Visible

_PLAIN: dict[str, type[Spatial | Spectra]] = {
    "covariance": Covariances,
    "spectrum": Spectra,
    "relative": RelativeSpectra,
    "waveform": Waveforms,
}


class Features(nn.Module):
    """One of --features: a measure that is adapted to the windows, then perhaps a projection learned from a sample."""

    measure: Filters | Spatial | Spectra | Rhythms | Symmetric
    projection: Xdawn | WithinGroups | None

    def __init__(self, name: str, config: ModelConfig) -> None:
        super().__init__()
        if name in ("filters", "slopes"):
            bank = Filters if name == "filters" else Slopes
            sizes = (len(config.channels), config.bank_length, config.kernel_groups, config.hop)
            self.measure = bank(*sizes, copies=config.keeps_signal)
            self.projection = None
        elif name == "evoked":
            self.measure = Epochs(config, config.bank_length)
            self.projection = Xdawn(self.measure, config.outputs)
        else:
            plain = name.removeprefix(SYMMETRIC)
            measure = (
                Rhythms(config, config.within_length)
                if plain == "within"
                else _PLAIN[plain](config, config.bank_length)
            )
            self.measure = measure if name == plain else Symmetric(measure, config)
            self.projection = WithinGroups(measure.size) if plain == "within" else None
        self.size = (self.projection or self.measure).size
        self.is_pretrained = False

    def forward(self, window: Visible) -> Tensor:
        measured: Tensor = self.measure(window.values, window.inside)
        return self.projection(measured) if self.projection else measured

    def fit(self, window: Visible, sample: Sample, seed: int, device: torch.device) -> Tensor:
        """Returns the measure of these windows, on the host."""
        measured = self.measure.adapt(window.values, window.inside, seed, device).cpu()
        self.measure.cpu()
        if self.projection:
            self.projection.learn(measured, sample)
        return measured


def pretrained_features(config: ModelConfig) -> nn.ModuleDict:
    """Those that need groups and no labels, so that pre-training can learn them."""
    names = ["within", *[f"{SYMMETRIC}within"] * has_sides(config)] if config.within_length else []
    return nn.ModuleDict({name: Features(name, config) for name in names})


class Head(nn.Module):
    """Keeps the features of the windows that it was fitted to, its landmarks, and compares others with them.

    A window's waveform is the signal itself. So that head is linear, which needs only a weight for each feature.
    """

    centre: Tensor
    gain: Tensor
    landmarks: Tensor
    coefficients: Tensor
    intercept: Tensor

    def __init__(self, name: str, config: ModelConfig) -> None:
        super().__init__()
        self.features = Features(name, config)
        self.register_buffer("centre", torch.zeros(self.features.size))
        self.register_buffer("gain", torch.ones(()))
        self.is_linear = name == "waveform" and not config.keeps_signal
        if not self.is_linear:
            self.register_buffer("landmarks", torch.zeros(config.landmarks, self.features.size, dtype=torch.float16))
        inputs = self.features.size if self.is_linear else config.landmarks
        self.register_buffer("coefficients", torch.zeros(inputs, config.outputs))
        self.register_buffer("intercept", torch.zeros(1, config.outputs))

    def forward(self, window: Visible) -> Tensor:
        features = self.features(window).to(self.centre.dtype).to(self.centre.device)
        standard = (features - self.centre) * self.gain
        inputs = standard if self.is_linear else _kernel(standard, self.landmarks.to(features.dtype))
        return inputs @ self.coefficients + self.intercept

    def fit(self, window: Visible, sample: Sample, seed: int, device: torch.device) -> Tensor | None:
        """Returns each window's prediction from the other CV groups, at the penalty that makes those best."""
        features, is_judged, held_out = self.features, bool(sample.judged.any()), None
        measured = features(window) if features.is_pretrained else features.fit(window, sample, seed, device)
        if features.projection and not features.is_pretrained:
            # A projection has seen the windows' labels or groups, so holding one out means learning it again.
            held_out = self._cross_validate(features.projection, measured, sample) if is_judged else None
            features.projection.learn(measured, sample)
            measured = features.projection(measured)
        standard = self._standardise(measured)
        kernel = standard @ standard.T if self.is_linear else _kernel(standard, standard)
        ridge = Ridge(kernel, sample.targets, sample.weights)
        if is_judged and held_out is None:
            held_out = ridge.held_out(sample.cv_groups)
        best = USUAL_PENALTY if held_out is None else int(sample.error(held_out).argmin())
        coefficients, intercept = (each[best] for each in ridge.solutions())
        self.coefficients.copy_(standard.T @ coefficients if self.is_linear else coefficients)
        self.intercept.copy_(intercept)
        return None if held_out is None else held_out[best]

    def _standardise(self, features: Tensor) -> Tensor:
        """Keeps the landmarks, and returns them as they are rounded."""
        centre, gain = _standard(features)
        self.centre.copy_(centre)
        self.gain.copy_(gain)
        standard = (features - centre) * gain
        return (standard if self.is_linear else self.landmarks.copy_(standard)).double()

    def _cross_validate(self, projection: Xdawn | WithinGroups, measured: Tensor, sample: Sample) -> Tensor:
        predictions = sample.targets.repeat(len(PENALTIES), 1, 1)
        for fold in sample.folds.unique():
            kept = sample.folds != fold
            rest = sample.select(kept)
            projection.learn(measured[kept], rest)
            features = projection(measured)
            centre, gain = _standard(features[kept])
            standard = (features - centre) * gain
            kernel = _kernel(standard, standard[kept])
            coefficients, intercepts = Ridge(kernel[kept], rest.targets, rest.weights).solutions()
            predictions[:, ~kept] = kernel[~kept] @ coefficients + intercepts
        return predictions


class FixedHeads(nn.Module):
    """A head for each of the config's features, and their weighted sum: logits, or the standardised target."""

    weights: Tensor
    scale: Tensor
    scores: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.classifies = not config.target
        self.heads = nn.ModuleDict({name: Head(name, config) for name in config.features})
        self.register_buffer("weights", torch.full((len(self.heads),), 1 / len(self.heads)))
        self.register_buffer("scale", torch.tensor(USUAL_SCALE if self.classifies else 1.0))
        # On held-out CV groups, for each head and then their mix: the accuracy under the class weights, or R².
        self.register_buffer("scores", torch.full((len(self.heads) + 1,), 0.0))

    def forward(self, window: Visible) -> Tensor:
        with torch.no_grad(), full_float32(window.values.device):
            outputs = torch.stack([head(window) for head in self.heads.values()], 2)
            return outputs @ self.weights * self.scale

    def each(self) -> Iterator[Head]:
        return (head for head in self.heads.values() if isinstance(head, Head))

    def fit(self, window: Visible, sample: Sample, seed: int, device: torch.device) -> Tensor:
        """Returns what `forward` would give for each window had its CV group been held out."""
        fitted = [head.fit(window, sample, seed + number, device) for number, head in enumerate(self.each())]
        held_out = [each for each in fitted if each is not None]
        if not held_out:
            return torch.zeros(sample.targets.shape)
        weights = mixing_weights(held_out, sample)
        mixed = torch.stack(held_out, 2) @ weights
        self.weights.copy_(weights)
        if self.classifies:
            self.scale.fill_(logit_scale(mixed, sample))
        self.scores.copy_(sample.score(torch.stack([*held_out, mixed])))
        return (mixed * self.scale).float()


def _standard(features: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and the gain that make the mean squared distance between two windows 1."""
    return features.mean(0), (2 * features.var(0, correction=0).sum() + 1e-12).rsqrt()


def _kernel(rows: Tensor, columns: Tensor) -> Tensor:
    distances = rows.square().sum(1, keepdim=True) + columns.square().sum(1) - 2 * rows @ columns.T
    return (-distances.relu() / 2).exp()
