"""Gemma 3 and LLaVA: chat models that resize every image to one size, and make the same number of tokens of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from samestep.engine import dropout_keys
from samestep.tasks.common.towers.planned_kernels import allow_planned_attention
from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.data.formats import ChatFormat, Shown
from samestep.tasks.vlm.families.chat import ChatModel
from samestep.tasks.vlm.families.masks import decoder_masks, kept_apart
from samestep.tasks.vlm.model import image_keys


def has_fixed_size(config: Any, processor: Any) -> bool:
    """Pixtral is a LLaVA whose tower takes any size, and Gemma's pan and scan adds crops to some images."""
    if config.model_type not in ("gemma3", "llava") or getattr(processor.image_processor, "do_pan_and_scan", False):
        return False
    return config.vision_config.model_type in ("clip_vision_model", "siglip_vision_model")


class FixedSizeFormat(ChatFormat):
    def __init__(self, processor: Any, image_size: int | None) -> None:
        super().__init__(processor, image_size)
        self._any_image = replace(self.blank(), inputs={})
        self.image_tokens = sum(processor.create_mm_token_type_ids(self._ids([self._any_image.text]))[0])

    def show(self, image: Image | Tensor, **settings: Any) -> Shown:
        if isinstance(image, Tensor):
            return replace(self._any_image, inputs={"features": image[None]})
        return super().show(image, **settings)


class FixedSizeModel(ChatModel):
    format_class = FixedSizeFormat
    merges_images = True

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(network, processor)
        allow_planned_attention(self.image_tower)

    def image_features(self, batch: Batch) -> Tensor:
        """[images, tokens, width]."""
        with dropout_keys("image", image_keys(batch)):
            return self._encode(batch["pixel_values"])

    def decoder_inputs(self, batch: Batch, embeddings: Tensor, features: Tensor | None) -> dict[str, Any]:
        if self.network.config.model_type != "gemma3" or features is None:
            return super().decoder_inputs(batch, embeddings, features)
        # In Gemma 3 the tokens of one image see each other in both directions.
        in_image = batch["input_ids"] == self.network.config.image_token_id
        blocks = torch.where(in_image, (in_image.cumsum(1) - 1) // self.format.image_tokens, -1)
        masks = decoder_masks(self.decoder.config, embeddings, None, blocks)
        if "owners" not in batch:
            return {"attention_mask": masks}
        return {"attention_mask": kept_apart(masks, batch["owners"]), "position_ids": batch["positions"]}

    def encoder_output(self, batch: Batch) -> Any:
        is_gemma = self.network.config.model_type == "gemma3"
        return BaseModelOutputWithPooling(pooler_output=batch["features"] if is_gemma else list(batch["features"]))

    @property
    def cached_tokens(self) -> int:
        return self.format.image_tokens

    def embed(self, pictures: Sequence[Image], device: torch.device) -> Tensor:
        return self._encode(torch.cat([self.format.show(each).inputs["pixel_values"] for each in pictures]).to(device))

    def _encode(self, pixels: Tensor) -> Tensor:
        features = self.network.get_image_features(pixel_values=pixels).pooler_output
        return features if isinstance(features, Tensor) else torch.stack(features)
