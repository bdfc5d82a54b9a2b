"""Gemma 3: a LLaVA in whose decoder the tokens of one image see each other in both directions."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.families.llava import Llava
from samestep.tasks.vlm.families.masks import decoder_masks, kept_apart


class Gemma3(Llava):
    @staticmethod
    def accepts(config: Any, processor: Any) -> bool:
        """Pan and scan adds crops to some images."""
        return Llava.accepts(config, processor) and not getattr(processor.image_processor, "do_pan_and_scan", False)

    def decoder_inputs(self, batch: Batch, embeddings: Tensor, features: Tensor | None) -> dict[str, Any]:
        if features is None:
            return super().decoder_inputs(batch, embeddings, features)
        in_image = batch["input_ids"] == self.network.config.image_token_id
        blocks = torch.where(in_image, (in_image.cumsum(1) - 1) // self.format.image_tokens, -1)
        masks = decoder_masks(self.decoder.config, embeddings, None, blocks)
        if "owners" not in batch:
            return {"attention_mask": masks}
        return {"attention_mask": kept_apart(masks, batch), "position_ids": batch["positions"]}

    def encoder_output(self, batch: Batch) -> Any:
        return BaseModelOutputWithPooling(pooler_output=batch["features"])
