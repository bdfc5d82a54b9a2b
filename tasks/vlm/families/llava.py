"""LLaVA: a chat model that resizes every image to one size, and makes the same number of tokens of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from samestep.engine import dropout_keys
from samestep.tasks.common.towers.planned_kernels import allow_planned_attention
from samestep.tasks.vlm.data.batches import Batch, image_keys
from samestep.tasks.vlm.data.formats import ImageInputs
from samestep.tasks.vlm.families.chat import ChatFormat, ChatModel


class LlavaFormat(ChatFormat):
    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self._any_image = replace(self.blank(), inputs={})
        self.image_tokens = sum(processor.create_mm_token_type_ids(self._ids([self._any_image.text]))[0])

    def preprocess(self, image: Image | Tensor, **settings: Any) -> ImageInputs:
        if isinstance(image, Tensor):
            return replace(self._any_image, inputs={"features": image[None]})
        return super().preprocess(image, **settings)


class Llava(ChatModel):
    format_class = LlavaFormat
    merges_images = True

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(network, processor)
        allow_planned_attention(self.image_tower)

    @staticmethod
    def accepts(config: Any, processor: Any) -> bool:
        """Pixtral is a LLaVA whose tower takes any size."""
        return config.vision_config.model_type in ("clip_vision_model", "siglip_vision_model")

    def image_features(self, batch: Batch) -> Tensor:
        """[images, tokens, width]."""
        with dropout_keys("image", image_keys(batch)):
            return self._encode(batch["pixel_values"])

    def encoder_output(self, batch: Batch) -> Any:
        return BaseModelOutputWithPooling(pooler_output=list(batch["features"]))

    def embed(self, images: Sequence[Image], device: torch.device) -> Tensor:
        return self._encode(
            torch.cat([self.format.preprocess(each).inputs["pixel_values"] for each in images]).to(device)
        )

    def _encode(self, pixels: Tensor) -> Tensor:
        features = self.network.get_image_features(pixel_values=pixels).pooler_output
        return features if isinstance(features, Tensor) else torch.stack(features)
