"""Checkpoints in the layout of the EXIF as Language authors' code, as transformers models."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from samestep.engine.toolkit import read_foreign_weights
from samestep.utils.errors import UserError

TOKENIZER = "distilbert/distilbert-base-uncased"
SCALE = 100.0  # CLIP's, which they keep fixed
State = dict[str, Tensor]
_RESNET_NAMES = (
    (r"^conv1\.", "embedder.embedder.convolution."),
    (r"^bn1\.", "embedder.embedder.normalization."),
    (r"^layer(\d)\.", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers."),
    (r"\.conv(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.normalization."),
    (r"\.downsample\.0\.", ".shortcut.convolution."),
    (r"\.downsample\.1\.", ".shortcut.normalization."),
)


@dataclass(frozen=True)
class Checkpoint:
    """The towers' sizes are read from the weights' shapes."""

    path: Path
    state: State

    def image_tower(self) -> tuple[Any, nn.Linear]:
        """A ResNetModel, and the linear head that follows its pooled output."""
        from transformers import ResNetConfig, ResNetModel

        state = self._part("visual", "conv1.weight", "layer1.0.conv2.weight", "fc.weight", "fc.bias")
        head = nn.Linear(state["fc.weight"].shape[1], state["fc.weight"].shape[0])
        self._fill(head, {name: state.pop(f"fc.{name}") for name in ("weight", "bias")}, "visual.fc")
        bottleneck = "layer1.0.conv3.weight" in state
        last = f"conv{3 if bottleneck else 2}.weight"
        stages = [stage for stage in range(1, 10) if f"layer{stage}.0.{last}" in state]
        config = ResNetConfig(
            embedding_size=len(state["conv1.weight"]),
            hidden_sizes=[len(state[f"layer{stage}.0.{last}"]) for stage in stages],
            depths=[_count(state, rf"layer{stage}\.(\d+)\.") for stage in stages],
            layer_type="bottleneck" if bottleneck else "basic",
        )
        resnet = ResNetModel(config)
        self._fill(resnet, {resnet_name(name): value for name, value in state.items()}, "visual")
        return resnet.eval(), head

    def text_tower(self) -> Any:
        from transformers import DistilBertConfig, DistilBertModel

        words, places = "embeddings.word_embeddings.weight", "embeddings.position_embeddings.weight"
        inner = "transformer.layer.0.ffn.lin1.weight"
        state = self._part("transformer", words, places, inner)
        state.pop("embeddings.position_ids", None)  # Older versions of transformers saved this constant.
        vocabulary, width = state[words].shape
        config = DistilBertConfig(
            vocab_size=vocabulary,
            dim=width,
            n_heads=max(1, width // 64),
            n_layers=_count(state, r"transformer\.layer\.(\d+)\."),
            hidden_dim=len(state[inner]),
            max_position_embeddings=len(state[places]),
        )
        distilbert = DistilBertModel(config)
        self._fill(distilbert, state, "transformer")
        return distilbert.eval()

    def _part(self, name: str, *needed: str) -> State:
        part = {key.removeprefix(f"{name}."): value for key, value in self.state.items() if key.startswith(f"{name}.")}
        if missing := [key for key in needed if key not in part]:
            raise UserError(
                f"{self.path} is not in the EXIF as Language authors' layout: it has no model.{name}.{missing[0]}. "
                "Name their checkpoint, or a samestep run folder."
            )
        return part

    def _fill(self, module: nn.Module, state: State, part: str) -> None:
        try:
            module.load_state_dict(state)
        except RuntimeError as error:
            cause = " ".join(str(error).split()[:40])
            raise UserError(f"{self.path}: the weights under model.{part} are incomplete or odd. {cause}") from None


def read_checkpoint(path: Path) -> Checkpoint:
    file, state = read_foreign_weights(path)
    return Checkpoint(file, {re.sub(r"^(module\.|model\.)+", "", name): value for name, value in state.items()})


def resnet_name(name: str) -> str:
    """From torchvision's name for a weight to transformers'."""
    for pattern, replacement in _RESNET_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _count(state: State, pattern: str) -> int:
    return len({match[1] for name in state if (match := re.match(pattern, name))})
