"""Towers that another library runs whole, up to the embedding. They answer as transformers' models do."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from samestep.tasks.common.towers.text import TextTower, Tokenizing


@dataclass
class TowerConfig:
    """What the towers read of a transformers configuration."""

    model_type: str
    hidden_size: int  # of the embedding
    settings: dict[str, Any]  # all that the embedding depends on, but the parameters

    def to_dict(self) -> dict[str, Any]:
        return {"model_type": self.model_type, **self.settings}


class Embedded(NamedTuple):
    pooler_output: Tensor  # [batch, width]

    @property
    def last_hidden_state(self) -> Tensor:
        return self.pooler_output[:, None]


class WholeTextTower(TextTower):
    """`model(input_ids=..., attention_mask=...)` gives an `Embedded`."""

    def __init__(self, model: nn.Module, tokenizing: Tokenizing) -> None:
        super().__init__(model, SimpleNamespace(model_max_length=tokenizing.max_length))
        self.tokenizing, self.pools_itself = tokenizing, True
