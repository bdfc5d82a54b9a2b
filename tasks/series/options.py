"""The options of pre-training and fine-tuning, in groups."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from samestep.readers.series.options import PreprocessingOptions, RecordingOptions, WindowOptions
from samestep.readers.series.signal.events import Events
from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.utils.errors import UserError
from samestep.utils.options import OptionGroup, TrainOptions, option

_STEPS_APART = 100
Features = Literal["filters", "slopes", "spectrum", "relative", "covariance", "within", "evoked", "waveform"]
Symmetric = Literal["symmetric_relative", "symmetric_covariance", "symmetric_within"]


@dataclass(kw_only=True)
class EncoderOptions(OptionGroup):
    patch: int | None = option(None, least=1, most=2**20, is_size=True)
    """Samples in one token. Default: a sixteenth of the window. A pre-trained model keeps its own."""
    width: int | None = option(None, least=1, most=2**16, is_size=True)
    """The transformer's width. Default: 64, or a pre-trained model's."""
    layers: int | None = option(None, least=1, most=2**10, is_size=True)
    """The transformer's depth. Default: 2, or a pre-trained model's."""
    heads: int | None = option(None, least=1, most=2**10, is_size=True)
    """Attention heads. Default: 4, or a pre-trained model's."""
    dropout: float = option(0.0, least=0, below=1)
    """Dropout inside the transformer."""


@dataclass
class SeriesOptions(EncoderOptions, PreprocessingOptions, RecordingOptions, WindowOptions, TrainOptions):
    # Without --max_steps or --max_epoch, a run takes this many steps, or `default_epochs` if that is more.
    default_steps: ClassVar[int] = 400

    val_fraction: float | None = None  # type: ignore[assignment]
    """The fraction of recordings held out when there is no validation data; 0 trains on everything.
    Default: 0.1, but 0 if there is --test_data and the training data has under 1,000 windows."""
    batch_size: int = 16
    """The global batch size: windows per optimizer step, over all processes."""
    base_lr: float = 3e-3
    """The peak learning rate."""
    save_every_epochs: int | None = None  # type: ignore[assignment]
    """Epochs between checkpoints. Default: 1 with --max_epoch, and else as many as make 100 steps."""
    eval_every_iteration: int | None = None
    """Steps between evaluations. Default: each epoch with --max_epoch, and else as many epochs as make 100 steps."""
    augment: bool = True
    """Data augmentation: trim each training window's ends and scale its amplitude, each by about a tenth."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for checked in (SignalProcessing, Events):
            checked.of(self)

    @property
    def is_tested(self) -> bool:
        return bool(self.test_data)

    def usual_steps(self, windows: int) -> int:
        return max(self.default_steps, self.default_epochs * math.ceil(windows / self.batch_size))

    def fitted_to(self, windows: int) -> Self:
        """With the defaults that depend on the data's size: an epoch of a small data set is a step or two."""
        steps = math.ceil(windows / self.batch_size)
        epochs = 1 if self.max_epoch is not None else math.ceil(_STEPS_APART / steps)
        defaults = {
            "max_steps": self.usual_steps(windows) if self.max_epoch is None else None,
            "save_every_epochs": epochs,
            "eval_every_iteration": epochs * steps if epochs > 1 else None,
        }
        return self.with_values(**{name: value for name, value in defaults.items() if getattr(self, name) is None})


@dataclass
class ClassifierOptions(SeriesOptions):
    freeze_steps: int = option(0, least=0)
    """Train only the heads for this many steps, and then the pre-trained encoder too."""
    encoder_lr_scale: float | None = option(None, least=0)
    """The encoder's learning rate, as a fraction of --base_lr. Default: 0.1 with --pretrained_weights, or 1."""
    class_weights: tuple[str, ...] = ()
    """'balanced' weighs each class by the inverse of its windows; or CLASS=WEIGHT pairs, such as seizure=5."""
    landmarks: int = option(1024, least=0)
    """The most training windows that the fixed heads are fitted to. 0 leaves the transformer on its own."""
    features: tuple[Literal[Features, Symmetric], ...] = ()
    """The fixed heads. Default: those that suit the data. Each is weighted by how it does on held-out training data."""
    refit_heads: bool = True
    """The saved model's fixed heads are fitted to the held-out part of the training data too, once it has validated."""
    keep_signal: bool = False
    """Let the fixed heads hold raw pieces of the training signal. Anybody who has the model can read those."""
    publish_signal: bool = option(False, resume="once")
    """Consent to --hub_public for a model that holds raw pieces of its training signal."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder_lr_scale is None:
            self.encoder_lr_scale = 0.1 if self.pretrained_weights else 1.0
        if self.features and not self.landmarks:
            raise UserError("--landmarks 0 leaves the transformer on its own, with no use for --features. Remove one.")
        if self.keep_signal and self.landmarks and self.hub_public and not self.publish_signal:
            raise UserError(
                "--hub_public would publish raw pieces of the training signal, which a model with --keep_signal holds. "
                "Add --publish_signal to consent, or leave out --hub_public."
            )
        if self.freeze_steps and not (self.pretrained_weights or self.test_only):
            raise UserError("--freeze_steps would freeze a random encoder. Add --pretrained_weights, or leave it out.")


@dataclass
class FoldOptions(SeriesOptions):
    folds: int | None = option(None, least=2)
    """Cross-validate in this many folds: by person or --group, or else by recording. The scores are cv/..."""
    refit: bool = option(True, resume="free")
    """With --folds, also train the run's own model on all of the training data. --no_refit only cross-validates."""
    repeat_pretraining: bool = False
    """With --folds, repeat the run in --pretrained_weights for each fold, without that fold's held-out groups."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.test_only:  # which scores the one model, also under a run's own config.yaml
            return
        if self.repeat_pretraining and not (self.folds and self.pretrained_weights):
            raise UserError("--repeat_pretraining needs --folds, and --pretrained_weights with the run to repeat.")
        if not self.refit and not self.folds:
            raise UserError("--no_refit goes with --folds. Without that, it would leave nothing to train.")
        if not self.refit and (self.test_data or self.push_to_hub):
            raise UserError("--no_refit leaves no model for --test_data or --push_to_hub. Remove one of them.")
        if self.folds and self.start_epoch:
            raise UserError("With --folds, a run cannot go back to an epoch. --start_epoch 0 starts it again.")

    @property
    def is_tested(self) -> bool:
        return bool(self.test_data or self.folds)
