"""PaliGemma's prefix-LM attention: bidirectional over the image and the prefix, and causal over the suffix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import DynamicCache
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

from samestep.tasks.common.speedups.tied_lookup import tied_lookup
from samestep.tasks.vlm.formats import PrefixFormat
from samestep.tasks.vlm.loss import Head
from samestep.tasks.vlm.model import Batch, VisionLanguageModel


class PrefixModel(VisionLanguageModel):
    """Runs the decoder itself. PaliGemma's own forward pass counts image tokens with a host synchronisation."""

    format: PrefixFormat
    first_position = 0

    def image_features(self, batch: Batch) -> Tensor:
        """The image side's output for `batch["pixels"]`, [batch, image tokens, width]."""
        raise NotImplementedError

    def embed(self, pictures: Sequence[Image], device: torch.device) -> Tensor:
        pixels = torch.cat([self.format.question(picture, "").image["pixels"] for picture in pictures])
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
        present = batch["attention_mask"]
        image = self.project(
            batch["features"].to(embeddings.dtype) if "features" in batch else self.image_features(batch)
        )
        # The image's tokens come first, after any padding on the left.
        places = present.argmax(1, keepdim=True) + torch.arange(image.shape[1], device=image.device)
        inputs = embeddings.scatter(1, places[..., None].expand_as(image), image.to(embeddings.dtype))
        positions = (present.cumsum(1) - 1).clamp(min=0) + self.first_position
        states: Tensor = self.decoder(
            inputs_embeds=inputs,
            attention_mask=_masks(self.decoder.config, inputs, present, batch["in_prompt"], cache),
            position_ids=positions,
            cache=cache,
            use_cache=cache is not None,
        ).last_hidden_state
        return states

    def generate(self, batch: Batch, config: Any) -> Tensor:
        # Once the prefix's keys and values are cached, the rest is ordinary causal decoding. `generate` needs a token
        # to start from, so the last one is taken out of the cache and run again.
        cache = DynamicCache()
        last = self.hidden(batch, cache)[:, -1:]
        cache.crop(-1)
        cache.batch_repeat_interleave(config.num_beams)
        beams = (
            each.repeat_interleave(config.num_beams, 0) for each in (last, batch["attention_mask"], batch["in_prompt"])
        )
        last, present, in_prompt = beams
        masks = _masks(self.decoder.config, last, present, in_prompt, cache)

        def see_full_prefix(_: Any, args: Any, kwargs: Any) -> Any:
            """That token belongs to the prefix, so it sees further back than a sliding window would let it."""
            hook.remove()
            return args, {**kwargs, "attention_mask": masks}

        with self.decoder.register_forward_pre_hook(see_full_prefix, with_kwargs=True) as hook:
            ids: Tensor = self.network.generate(
                input_ids=batch["input_ids"],
                attention_mask=batch["attention_mask"],
                cache=cache,
                generation_config=config,
            )
        return ids


def _masks(config: Any, inputs: Tensor, present: Tensor, in_prompt: Tensor, cache: Any) -> Any:
    """In the form that this decoder and its attention kernel take."""
    arguments = {"attention_mask": present, "cache": cache, "block_sequence_ids": in_prompt.long() - 1}
    kinds = getattr(config, "layer_types", None)
    if kinds is None and getattr(config, "sliding_window", None):
        return create_sliding_window_causal_mask(config, inputs, **arguments)
    full = create_causal_mask(config, inputs, **arguments)
    if "sliding_attention" not in (kinds or ()):
        return full
    return {"full_attention": full, "sliding_attention": create_sliding_window_causal_mask(config, inputs, **arguments)}
