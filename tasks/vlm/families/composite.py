"""A new model in PaliGemma's manner: any image tower, a linear layer, and any causal language model."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from samestep.engine.toolkit import write_tensors
from samestep.tasks.common.adapters.lora import weights_to_export
from samestep.tasks.common.pretrained import load_model, load_pretrained, save_model
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.families.prefix import PrefixFormat, PrefixModel
from samestep.utils.errors import UserError
from samestep.utils.saved import write_model_config

PROJECTOR = "projector.safetensors"


class CompositeVLM(PrefixModel):
    """The image is one token for all of it, and then the tower's grid, averaged down to `grid` a side if given."""

    def __init__(self, tower: ImageTower, network: Any, tokenizer: Any, grid: int | None) -> None:
        rows, columns = (side if grid is None else min(side, grid) for side in tower.grid)
        super().__init__(network, PrefixFormat(tokenizer, tower.preprocessing, 1 + rows * columns))
        self.tower, self.grid, self.pooled_grid = tower, grid, (rows, columns)
        self.image_dropout = nn.Dropout(0.0)
        embedding = network.get_input_embeddings()
        with torch.no_grad():
            embeddings = embedding(torch.arange(min(len(embedding.weight), 1000)))
        # The image's tokens start as large as token embeddings, which is what a pretrained decoder can read.
        self.projector = nn.Linear(tower.token_width, embeddings.shape[1])
        nn.init.normal_(self.projector.weight, std=float(embeddings.std()) / tower.token_width**0.5)
        nn.init.zeros_(self.projector.bias)

    @property
    def image_tower(self) -> nn.Module:
        return self.tower

    def image_features(self, batch: Batch) -> Tensor:
        return self.pooled(self.tower_tokens(batch))

    def tower_tokens(self, batch: Batch) -> Tensor:
        """[images, 1 + the tower's grid, width]"""
        tokens, pooled = self.tower.features(batch["pixels"])
        pooled = pooled if pooled.shape[1] == tokens.shape[2] else tokens.mean(1)
        return torch.cat([pooled[:, None], tokens], 1)

    def pooled(self, features: Tensor) -> Tensor:
        pooled, tokens = features[:, :1], features[:, 1:]
        if self.grid == 0:
            return pooled
        if self.pooled_grid != self.tower.grid:
            planes = tokens.unflatten(1, self.tower.grid)  # [batch, rows, columns, width]
            rows, columns = self.pooled_grid
            tokens = average_down(average_down(planes, 1, rows), 2, columns).flatten(1, 2)
        return torch.cat([pooled, tokens], 1)

    def project(self, features: Tensor) -> Tensor:
        # Towers differ a hundredfold in the size of their outputs.
        projected: Tensor = self.projector(self.image_dropout(functional.layer_norm(features, features.shape[2:])))
        return projected

    def cache_key(self) -> str:
        return f"assembled {self.tower.cache_key()} {self.pooled_grid}"

    def compile_targets(self) -> list[nn.Module]:
        return [self.tower.model, self.decoder]

    def export(self, folder: Path) -> None:
        self.tower.save(folder / "image_tower")
        save_model(self.network, folder / "text_model", weights_to_export(self.network))
        self.format.tokenizer.save_pretrained(folder / "text_model")
        write_tensors(self.projector.state_dict(), folder / PROJECTOR)
        write_model_config(folder, "vlm", **self.model_config())

    def model_config(self) -> dict[str, Any]:
        return {"layout": "parts", "image_grid": self.grid, "prompting": asdict(self.prompting)}


def read_language_model(name: str | Path) -> tuple[Any, Any]:
    """A causal language model and its tokenizer."""
    config = load_pretrained(transformers.AutoConfig, name)
    kind = config.model_type
    if config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise UserError(f"--text_model {name} is a {kind} model. Name a causal language model, such as GPT-2 or Gemma.")
    network = load_model(transformers.AutoModelForCausalLM, name)
    return network, load_pretrained(transformers.AutoTokenizer, name)


def average_down(values: Tensor, dim: int, size: int) -> Tensor:
    """Adaptive average pooling along one dimension. torch's own has no deterministic gradient on a GPU."""
    length = values.shape[dim]
    bounds = [(cell * length // size, math.ceil((cell + 1) * length / size)) for cell in range(size)]
    return torch.stack([values.narrow(dim, start, end - start).mean(dim) for start, end in bounds], dim)
