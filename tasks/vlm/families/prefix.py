"""PaliGemma's prefix-LM attention: bidirectional over the image and the prefix, and causal over the suffix."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList

from samestep.engine import dropout_keys
from samestep.readers.image_text.schema.chats import IMAGE, Message, count_images, text_of
from samestep.tasks.common.speedups.tied_lookup import tied_lookup
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.vlm.data.batches import Batch, Prompt, image_keys, text_dropout, with_images
from samestep.tasks.vlm.data.formats import Format, ImageInputs
from samestep.tasks.vlm.families.masks import can_pack, decoder_masks, kept_apart
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.objectives.cross_entropy import Head
from samestep.utils.errors import UserError


class PrefixFormat(Format):
    """Image tokens, BOS, prefix, newline; then the suffix and EOS.

    The images that open a chat come before BOS, and any other where the chat has it.
    `preprocessing` must squash and never crop: a box is measured on the whole image, and a question may be about
    its edge.
    """

    default_prompt = "caption en"

    def __init__(self, tokenizer: Any, preprocessing: Preprocessing, image_tokens: int) -> None:
        if tokenizer.eos_token_id is None:
            raise UserError(f"{tokenizer.name_or_path} has no end-of-text token. Name a causal language model.")
        self.tokenizer, self.stop = tokenizer, tokenizer.eos_token_id
        self.preprocessing, self.image_tokens = preprocessing, image_tokens
        self.image_size = preprocessing.needed_side()
        self._last: tuple[str, list[int]] = "", []
        self.start: list[int] = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]

    def prompt_lengths(self, chats: Sequence[Sequence[Message]], causal_turns: bool) -> list[int]:
        return [len(self.ask(chat, [], causal_turns).ids) - self.image_tokens * count_images(chat) for chat in chats]

    def preprocess(self, image: Image | Tensor) -> ImageInputs:
        if isinstance(image, Tensor):
            return ImageInputs({"features": image[None]})
        return ImageInputs({"pixels": torch.from_numpy(self.preprocessing(image).copy())[None]})

    def ask(self, messages: Sequence[Message], images: Sequence[ImageInputs], causal_turns: bool = False) -> Prompt:
        self.check(messages)
        prompt, text = Prompt([], [each.inputs for each in images]), ""

        def end_text() -> None:
            nonlocal text
            if text and self._last[0] != text:  # captions all share one
                self._last = text, self._ids([text])[0]
            prompt.ids += self._last[1] if text else []
            text = ""

        def add_image() -> None:
            end_text()
            prompt.image_places += range(len(prompt.ids), len(prompt.ids) + self.image_tokens)
            prompt.ids += [self.pad] * self.image_tokens

        first = [message["role"] for message in messages].index("user")
        opening = len(list(takewhile(IMAGE.__eq__, messages[first]["content"])))
        for _ in range(opening):
            add_image()
        prompt.ids += self.start
        for place, message in enumerate(messages):
            if causal_turns and message["role"] == "assistant" and place > first:
                end_text()
                prompt.prefix = prompt.prefix or len(prompt.ids)
                prompt.ids += self.answer_ids([text_of(message["content"])])[0]
                continue
            for part in self._parts(message)[opening if place == first else 0 :]:
                if part == IMAGE:
                    add_image()
                else:
                    text += part["text"]
            text += "\n"
        end_text()
        prompt.prefix = prompt.prefix or len(prompt.ids)
        return prompt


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

    def embed(self, images: Sequence[Image], device: torch.device) -> Tensor:
        pixels = torch.cat([self.format.preprocess(image).inputs["pixels"] for image in images])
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
            masks = kept_apart(decoder_masks(self.decoder.config, inputs, None, blocks), batch)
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
