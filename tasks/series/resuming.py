"""The model that a checkpoint holds. A resumed run builds that one, even if its data would now lead to another."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from samestep.engine.toolkit import MANIFEST, find_damage, open_tensors, read_shards, run_folder
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.encoder import TAPS
from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions
from samestep.utils.saved import WEIGHTS, find_model


def tested_checkpoint(args: TrainOptions) -> Path | None:
    path = Path(args.test_ckpt or "").expanduser()
    return path.absolute() if args.test_ckpt and (path / MANIFEST).exists() else None


@dataclass(frozen=True)
class Resumed:
    tensors: Mapping[str, Tensor]
    config: ModelConfig | None  # None until the run has saved a model. The tensors' shapes then stand in for it.

    @classmethod
    def find(cls, args: TrainOptions, labelled: bool) -> "Resumed | None":
        """None for a new run, and in the folder of another script's run, which the engine refuses."""
        checkpoints = list(filter(None, [tested_checkpoint(args)]))
        if args.resumes and not args.test_only:
            by_step = run_folder.list_checkpoints(Path(args.checkpoint_dir).expanduser())
            checkpoints = [path for step, path in reversed(by_step.items()) if step]
        checkpoint = next((each for each in checkpoints if not find_damage(each)), None)
        if checkpoint is None:
            return None
        tensors = open_tensors(checkpoint / WEIGHTS) | read_shards(checkpoint / WEIGHTS)
        is_autoencoder = "trust" in tensors
        if "encoder.stem.gain" not in tensors or is_autoencoder == labelled:
            return None
        with suppress(UserError):
            return cls(tensors, ModelConfig.read(find_model(checkpoint.parent.parent)).as_validated)
        return cls(tensors, None)

    @property
    def outputs(self) -> int:
        """Of a fine-tuned model: one for each class, or one for a regressor."""
        return self.tensors["head.weight"].shape[0]

    def part(self, module: str) -> dict[str, Tensor]:
        """The state dict of one of the model's modules."""
        prefix = f"{module}."
        return {name.removeprefix(prefix): each for name, each in self.tensors.items() if name.startswith(prefix)}

    def takes(self, channels: Sequence[str]) -> bool:
        if self.config:
            return self.config.channels == tuple(channels)
        kernels = self.tensors.get("encoder.stem.kernels")  # a frozen encoder is in no checkpoint
        return kernels is None or kernels.shape[1] == TAPS * len(channels)

    def fits(self, derived: ModelConfig) -> bool:
        """Whether it can learn from the data that `derived` was made from."""
        if self.config:
            has_outputs = bool(self.config.target) == bool(derived.target) and {*self.config.classes} >= {
                *derived.classes
            }
        else:
            has_outputs = derived.outputs in (0, self.outputs)
        return has_outputs and self.takes(derived.channels)

    def restored(self, derived: ModelConfig) -> ModelConfig:
        """The model's own config or, failing that, `derived` with the checkpoint's sizes."""
        if self.config:
            return self.config
        if (samples := self.tensors.get("encoder.from_samples.weight")) is not None:
            derived = replace(derived, patch=samples.shape[1] // (2 * len(derived.channels)))
        if (responses := self.tensors.get("mix.fixed.heads.evoked.features.projection.responses")) is not None:
            derived = replace(derived, bank_length=responses.shape[1])
        heads = [f"mix.fixed.heads.{name}" for name in derived.features] or ["bank"]
        landmarks = next((self.tensors[key] for head in heads if (key := f"{head}.landmarks") in self.tensors), None)
        return derived if landmarks is None else replace(derived, landmarks=landmarks.shape[0])
