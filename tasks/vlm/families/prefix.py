"""PaliGemma's prefix-LM attention: bidirectional over the image and the prefix, and causal over the suffix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList

from samestep.engine import dropout_keys
from samestep.tasks.common.speedups.tied_lookup import tied_lookup
from samestep.tasks.vlm.data.batches import Batch, with_images
from samestep.tasks.vlm.data.formats import PrefixFormat
from samestep.tasks.vlm.families.masks import can_pack, decoder_masks, kept_apart
from samestep.tasks.vlm.model import VisionLanguageModel, image_keys, text_dropout
from samestep.tasks.vlm.objectives.cross_entropy import Head


class PrefixModel(VisionLanguageModel):
    """Runs the decoder itself. PaliGemma's own forward pass counts image tokens with a host synchronisation."""

    format: PrefixFormat
    first_position = 0

    @property
    def shares_rows(self) -> bool:
        return can_pack(self.decoder.config)

    def image_features(self, batch: Batch) -> Tensor:
        """The image side's output for `batch["pixels"]`, [images, image tokens, width]."""
        raise NotImplementedError

    def embed(self, pictures: Sequence[Image], device: torch.device) -> Tensor:
        pixels = torch.cat([self.format.show(picture).inputs["pixels"] for picture in pictures])
        return self.image_features({"pixels": pixels.to(device)})

    def project(self, features: Tensor) -> Tensor:
        """From the image side's width to the decoder's."""
        raise NotImplementedError

    def hidden(self, batch: Batch, cache: Any = None) -> Tensor:
        return self._decode(batch, self.network.get_input_embeddings()(batch["input_ids"]), cache)

    def hidden_and_head(self, batch: Batch) -> tuple[Tensor, Head]:
        if not self.speedups:
            return super().hidden_and_head(batch)
        head = Head.of(self.network)
        embeddings, weight = tied_lookup(self.network.get_input_embeddings(), batch["input_ids"], head.weight)
        return self._decode(batch, embeddings, None), replace(head, weight=weight)

    def _decode(self, batch: Batch, embeddings: Tensor, cache: Any) -> Tensor:
        inputs, present, blocks = self._with_images(batch, embeddings), batch["attention_mask"], _blocks(batch)
        if "owners" in batch:
            positions = batch["positions"]
            masks = kept_apart(decoder_masks(self.decoder.config, inputs, None, blocks), batch["owners"])
        else:
            positions = (present.cumsum(1) - 1).clamp(min=0)
            masks = decoder_masks(self.decoder.config, inputs, present, blocks, cache)
        with text_dropout(batch):
            states: Tensor = self.decoder(
                inputs_embeds=inputs,
                attention_mask=masks,
                position_ids=positions + self.first_position,
                cache=cache,
                use_cache=cache is not None,
            ).last_hidden_state
        return states

    def _with_images(self, batch: Batch, embeddings: Tensor) -> Tensor:
        if not batch.keys() & {"pixels", "features"}:
            return embeddings
        with dropout_keys("image", image_keys(batch)):
            features = batch["features"].to(embeddings.dtype) if "features" in batch else self.image_features(batch)
            return with_images(embeddings, self.project(features), batch)

    def generate(self, batch: Batch, config: Any, processors: Sequence[Any] = ()) -> Tensor:
        # Once the prefix's keys and values are cached, the rest is ordinary causal decoding. `generate` needs a token
        # to start from, so the last one is taken out of the cache and run again.
        cache = DynamicCache()
        last = self.hidden(batch, cache)[:, -1:]
        cache.crop(-1)
        cache.batch_repeat_interleave(config.num_beams)
        last, present, blocks = (
            each.repeat_interleave(config.num_beams, 0) for each in (last, batch["attention_mask"], _blocks(batch))
        )
        masks = decoder_masks(self.decoder.config, last, present, blocks, cache)

        def see_full_prefix(_: Any, args: Any, kwargs: Any) -> Any:
            """Where that token belongs to the prefix, it sees further back than a sliding window would let it."""
            hook.remove()
            return args, {**kwargs, "attention_mask": masks}

        with self.decoder.register_forward_pre_hook(see_full_prefix, with_kwargs=True) as hook:
            ids: Tensor = self.network.generate(
                input_ids=batch["input_ids"],
                attention_mask=batch["attention_mask"],
                cache=cache,
                generation_config=config,
                logits_processor=LogitsProcessorList(processors),
            )
        return ids


def _blocks(batch: Batch) -> Tensor:
    in_prompt: Tensor = batch["in_prompt"]
    return in_prompt.long() - 1
