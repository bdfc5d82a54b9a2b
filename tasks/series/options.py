"""The options that pre-training and fine-tuning share."""

import math
from dataclasses import dataclass
from typing import ClassVar

from samestep.readers.series.options import RecordingOptions, WindowOptions
from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions

_STEPS_APART = 100


@dataclass
class SeriesOptions(RecordingOptions, WindowOptions, TrainOptions):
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

    patch: int | None = None
    """Samples in one token. Default: a sixteenth of the window. A pre-trained model keeps its own."""
    width: int | None = None
    """The transformer's width. Default: 64, or a pre-trained model's."""
    layers: int | None = None
    """The transformer's depth. Default: 2, or a pre-trained model's."""
    heads: int | None = None
    """Attention heads. Default: 4, or a pre-trained model's."""
    dropout: float = 0.0
    """Dropout inside the transformer."""
    augment: bool = True
    """Data augmentation: trim each training window's ends and scale its amplitude, each by about a tenth."""

    def __post_init__(self) -> None:
        given, self.val_fraction = self.val_fraction, self.val_fraction or 0.0  # the shared checks want a number
        TrainOptions.__post_init__(self)
        self.val_fraction = given
        WindowOptions.__post_init__(self)
        self.at_least(1, "patch", "width", "layers", "heads")
        if not 0 <= self.dropout < 1:
            raise UserError(f"--dropout must be at least 0 and below 1, not {self.dropout}.")

    def fit_to(self, windows: int) -> None:
        """Set the defaults that depend on the data's size: an epoch of a small data set is a step or two."""
        steps = math.ceil(windows / self.batch_size)
        epochs = 1 if self.max_epoch is not None else math.ceil(_STEPS_APART / steps)
        if self.max_steps is None and self.max_epoch is None:
            self.max_steps = max(self.default_steps, self.default_epochs * steps)
        if self.save_every_epochs is None:
            self.save_every_epochs = epochs
        if self.eval_every_iteration is None and epochs > 1:
            self.eval_every_iteration = epochs * steps
