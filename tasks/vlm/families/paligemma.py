"""transformers' PaliGemma 1 and 2."""

from typing import Any

import torch
from torch import Tensor, nn

from samestep.tasks.common.pretrained import model_digest
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.common.towers.planned_kernels import allow_planned_attention
from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.families.prefix import PrefixFormat, PrefixModel


class PaliGemma(PrefixModel):
    first_position = 1
    box_format = "loc"
    question_template = "answer en {}"

    def __init__(self, network: Any, processor: Any) -> None:
        preprocessing = Preprocessing.of(processor.image_processor)
        vision = network.config.vision_config
        tokens = (vision.image_size // vision.patch_size) ** 2
        super().__init__(network, PrefixFormat(processor.tokenizer, preprocessing, tokens))
        self.processor = processor
        allow_planned_attention(self.image_tower)
        self.mean = nn.Buffer(255 * torch.tensor(preprocessing.mean).view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(255 * torch.tensor(preprocessing.std).view(3, 1, 1), persistent=False)

    def image_features(self, batch: Batch) -> Tensor:
        pixels = batch["pixels"]
        values = (pixels - self.mean.to(pixels.device)) / self.std.to(pixels.device)
        features: Tensor = self.image_tower(values).last_hidden_state
        return features

    def project(self, features: Tensor) -> Tensor:
        projected: Tensor = self.network.model.multi_modal_projector(features)
        return projected

    def cache_key(self) -> str:
        return f"paligemma {model_digest(self.image_tower)} {self.processor.image_processor.to_json_string()}"
