"""What a saved model says about itself in samestep.json. Reading it needs no torch."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from samestep.readers.series.options import WindowOptions
from samestep.readers.series.signal.events import Events
from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.utils.saved import MODEL_CONFIG, read_model_config, reading_model, write_model_config


@dataclass(frozen=True)
class ModelConfig:
    channels: tuple[str, ...]
    mean: tuple[float, ...]  # of each channel, in the training recordings' units
    std: tuple[float, ...]
    patch: int
    width: int = 64
    layers: int = 2
    heads: int = 4
    window: int = 0  # 0: each recording is one window
    stride: int = 0
    rate: float | None = None  # the sampling rate in Hz of what the model sees, where it is known
    selected: tuple[str, ...] = ()  # --channels
    classes: tuple[str, ...] = ()  # none in a pre-trained model
    # The fixed heads: the window length that they were made for, and how many training windows they keep.
    bank_length: int = 0
    landmarks: int = 0
    target: tuple[float, ...] = ()  # of a regressor, in place of classes: the training targets' mean and deviation
    preprocessing: SignalProcessing = field(default=SignalProcessing(), kw_only=True)
    events: Events = field(default=Events(), kw_only=True)
    # The median length of the stretches of one class, if training cut longer recordings into such.
    stretch: int = field(default=0, kw_only=True)
    features: tuple[str, ...] = field(default=(), kw_only=True)  # the fixed heads; landmarks without any are a bank's
    hop: int = field(default=1, kw_only=True)  # samples between the places where filters are applied
    kernel_groups: int = field(default=6, kw_only=True)  # at each scale of a filter bank
    within_length: int = field(default=0, kw_only=True)  # the window length that the `within` features were made for
    keeps_signal: bool = field(default=True, kw_only=True)  # whether fixed heads may hold pieces of training signal
    # If the fixed heads were fitted again, with the held-out data: the `head_sizes` of those that were validated.
    before_refit: tuple[int, ...] = field(default=(), kw_only=True)
    # How small and how large the training windows' values were, against `mean` and `std`. Empty if that is not known.
    levels: tuple[float, ...] = field(default=(), kw_only=True)

    @property
    def outputs(self) -> int:
        """One for each class, or for the target. A pre-trained model has none."""
        return 1 if self.target else len(self.classes)

    @property
    def head_sizes(self) -> tuple[int, int, int]:
        """All in which two fits of the fixed heads can differ."""
        return self.landmarks, self.hop, self.kernel_groups

    @property
    def as_validated(self) -> "ModelConfig":
        """That of the model in the run's checkpoints."""
        landmarks, hop, kernel_groups = self.before_refit or self.head_sizes
        return replace(self, landmarks=landmarks, hop=hop, kernel_groups=kernel_groups, before_refit=())

    def cutting(self, window: int | str | None, stride: int | str | None) -> WindowOptions:
        """Windows as in training, unless the user says otherwise."""
        return (
            WindowOptions(self.window, stride or self.stride or None)
            if window is None
            else WindowOptions(window, stride)
        )

    def write(self, folder: Path) -> None:
        write_model_config(folder, "series", **asdict(self), notes=self._notes())

    def _notes(self) -> list[str]:
        """For the model's card."""
        notes = []
        if self.before_refit:
            notes.append(
                "After validation, the fixed heads were fitted again, with the held-out data too. "
                "The validation scores are from before that fit."
            )
        if self.landmarks:
            notes.append(f"It holds features, such as filter responses, of {self.landmarks:,} training windows.")
        if self.landmarks and self.keeps_signal:
            notes.append("**It also holds raw pieces of its training signal.** Share it only as you would the data.")
        return notes

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        saved = read_model_config(folder, "series")
        given = {field.name: saved[field.name] for field in fields(cls) if field.name in saved}
        with reading_model(folder / MODEL_CONFIG):
            given["preprocessing"] = SignalProcessing.of(saved.get("preprocessing", {"rate": saved.get("rate")}))
            events = {"triggers": "changes"} | saved.get("events", {})
            given["events"] = Events(**{name: _tuple(value) for name, value in events.items()})
            return cls(**{name: _tuple(value) for name, value in given.items()})


def _tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
