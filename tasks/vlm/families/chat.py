"""Models that take images inside a chat template.

A family that has no class of its own runs through its own forward pass, without sequence packing or the image cache.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jinja2 import TemplateError
from PIL import Image
from torch import Tensor, nn
from transformers import LogitsProcessorList

from samestep.engine.toolkit import internals
from samestep.readers.image_text.schema.chats import Message, count_images, text_message, text_of
from samestep.readers.image_text.schema.tools import CALLS, REASONING, TOOLS, with_strings
from samestep.tasks.common.attention import PRETRAINED_DECODER, packs_in_one_call, sequence_bounds, without_mask
from samestep.tasks.common.pretrained import model_digest
from samestep.tasks.vlm.data.batches import Batch, Prompt, network_inputs, text_dropout, with_images
from samestep.tasks.vlm.data.formats import Format, ImageInputs, UnfitChat, blank_image, is_plain, unwritten
from samestep.tasks.vlm.families.masks import attends_in_full, can_pack, decoder_masks, kept_apart
from samestep.tasks.vlm.families.processors import load_processor, with_default_system, without_default_system
from samestep.tasks.vlm.families.templates import PROBE, extras_of, probe_for, with_fixed_date
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.utils.errors import UserError

T = TypeVar("T")


class ChatFormat(Format):
    """The model's own chat template."""

    default_prompt = "Describe this image in one sentence."

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        self.image_token = str(getattr(processor, "image_token", "<image>"))
        self.saved_system = ""
        self.feature_id: int | None = None  # the token that an image's features replace
        self._probed: dict[tuple[int, int], int] = {}
        self._writes = {REASONING: True}
        self._dated: str | None = None  # in place of the processor's template, which is the one that is saved
        if isinstance(processor.chat_template, str):  # so that a chat can also be written without that system prompt
            processor.chat_template, self.saved_system = without_default_system(processor.chat_template)
        # What the template writes around an answer is found by giving it one.
        probe = text_message("user", "?", images=int(self.takes_images))
        asked = self._render([probe])
        before, _, after = self._render([probe, text_message("assistant", "ANSWER")], asks=False).partition("ANSWER")
        self.lead = before.removeprefix(asked) if before.startswith(asked) else ""
        self._special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        self.stop = next(filter(self._special.__contains__, self._ids([after])[0]), self.tokenizer.eos_token_id)
        # Templates that do not write BOS leave it to the tokenizer.
        self.add_bos = not (self.tokenizer.bos_token and asked.startswith(self.tokenizer.bos_token))
        try:
            self.has_system = "BE BRIEF" in self._render([text_message("system", "BE BRIEF"), probe])
        except UnfitChat:
            self.has_system = False

    def prompt_lengths(self, chats: Sequence[Sequence[Message]], causal_turns: bool) -> list[int]:
        """With one token standing for each image."""
        return list(map(len, self._ids([self._render(chat) for chat in chats])))

    def preprocess(self, image: Image.Image | Tensor, **settings: Any) -> ImageInputs:
        settings |= {"return_text_replacement_offsets": True, "return_tensors": "pt"}
        inputs = dict(self.processor(text=[self.image_token], images=[[image]], **settings))
        ((expansion,),) = inputs.pop("text_replacement_offsets")
        token_types = tuple(name for name in inputs if name.endswith("token_type_ids"))
        of_text = ("input_ids", "attention_mask", *token_types)
        tensors = {name: value for name, value in inputs.items() if name not in of_text}
        return ImageInputs(tensors, expansion["replacement"], token_types)

    def blank(self) -> ImageInputs:
        is_tiled = getattr(self.processor.image_processor, "do_image_splitting", False)
        return self.preprocess(blank_image(), **({"do_image_splitting": False} if is_tiled else {}))

    def ask(self, messages: Sequence[Message], images: Sequence[ImageInputs], causal_turns: bool = False) -> Prompt:
        start, *rest = self._render(messages).split(self.image_token)
        text = start + "".join(image.text + after for image, after in zip(images, rest, strict=True))
        ids = self._ids([text], self.add_bos)[0]
        names = images[0].token_types if images else ()
        per_token = {name: self.processor.create_mm_token_type_ids([ids])[0] for name in names}
        places = [place for place, token in enumerate(ids) if token == self.feature_id]
        grids = [each.grid for each in images]
        return Prompt(ids, [each.inputs for each in images], per_token, image_places=places, image_grids=grids)

    def answer_after(self, before: Sequence[Message], answer: Message) -> list[int]:
        """Calls and reasoning are what the template adds to the prompt for them, up to the token that ends a turn."""
        if is_plain(answer):
            return super().answer_after(before, answer)
        asked, full = self._render(before), self._render([*before, answer], asks=False)
        written = full[len(asked) :] if full.startswith(asked) else ""
        if CALLS not in answer and REASONING not in answer and "</think>" not in written:
            # The template has dropped the reasoning from the text, as it does in earlier turns.
            text = text_of(answer["content"]).strip()
            text = text.removeprefix("<think>").lstrip() if asked.rstrip().endswith("<think>") else text
            return [*self._ids([self._typed.marked(text)])[0], self.stop]
        if not written:
            raise UnfitChat("the model's chat template writes its prompt differently once it is answered")
        if self._typed.marked(answer.get(REASONING, "")) not in written:
            raise unwritten(REASONING)
        (ids,) = self._ids([written.rstrip()])
        if self.stop in ids:
            return ids[: ids.index(self.stop) + 1]
        return ids if ids[-1] in self._special else [*ids, self.stop]  # a call may end in a token of its own

    def writes(self, extra: str) -> bool:
        """Templates keep reasoning in some turns only, so `answer_after` looks for it in those that are learned."""
        if extra not in self._writes:
            try:
                self._writes[extra] = PROBE in self._apply_template(probe_for(extra), asks=False)
            except UnfitChat:
                self._writes[extra] = False
        return self._writes[extra]

    def fix_date(self) -> None:
        if isinstance(self.processor.chat_template, str):
            self._dated = with_fixed_date(self.processor.chat_template)

    def tokens_of(self, width: int, height: int) -> int:
        """Of a family that has no formula here, the processor is given a blank image of about that size."""
        if self.image_tokens:
            return self.image_tokens
        size = _rounded_up(width), _rounded_up(height)
        if size not in self._probed:
            self._probed[size] = len(self._ids([self.preprocess(Image.new("RGB", size)).text])[0])
        return self._probed[size]

    def _render(self, messages: Sequence[Message], asks: bool = True) -> str:
        self.check(messages)
        text = self._apply_template(messages, asks)
        if (places := text.count(self.image_token)) != (images := count_images(messages)):
            raise UnfitChat(f"the model's chat template shows {places} of its {images} images")
        return text

    def _apply_template(self, messages: Sequence[Message], asks: bool) -> str:
        marked = self._typed.marked
        turns = [{"role": each["role"], "content": self._content(each), **extras_of(each, marked)} for each in messages]
        tools = next((with_strings(each[TOOLS], marked) for each in messages if TOOLS in each), None)
        settings = {"tools": tools, "add_generation_prompt": asks, "tokenize": False, "chat_template": self._dated}
        try:
            return str(self.processor.apply_chat_template(turns, **settings))
        except (TemplateError, TypeError) as error:  # a template may add an object to a text
            raise UnfitChat(f"the model's chat template refuses it: {str(error)[:200]}") from None

    def _content(self, message: Message) -> str | list[Message]:
        """Templates ask whether an answer with calls has any content."""
        return "" if CALLS in message and not message["content"] else self._parts(message)


class ChatModel(VisionLanguageModel):
    format: ChatFormat
    format_class = ChatFormat
    # Whether the images' tokens are put in place here. The model's own way costs host synchronisations.
    merges_images = False

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(network, self.format_class(processor))
        self.processor = processor
        self.prompting.system = self.format.saved_system
        # Saved with the model, so that transformers alone also stops where a tuned answer ends.
        stops = network.generation_config.eos_token_id
        if self.format.stop not in (stops if isinstance(stops, list) else [stops]):
            network.generation_config.eos_token_id = self.format.stop
        if self.merges_images and self.format.takes_images:
            self.format.feature_id = network.config.image_token_id
        config = self.decoder.config
        if self.shares_rows and attends_in_full(config) and internals.attention_of(config) == "sdpa":
            internals.set_attention(config, PRETRAINED_DECODER)

    @staticmethod
    def load_processor(name: str | Path, config: Any) -> Any:
        processor = load_processor(name, config)
        if not getattr(processor, "chat_template", None):
            raise UserError(
                f"{name} is not PaliGemma and has no chat template. Name the model's instruction-tuned form."
            )
        return processor

    @property
    def shares_rows(self) -> bool:
        return self.merges_images and can_pack(self.decoder.config)

    def hidden(self, batch: Batch) -> Tensor:
        # Padding is on the right, where no real token looks. Without a mask, attention takes its fastest kernel.
        if self.merges_images:
            output = self._decode(batch)
        else:
            output = self.network.base_model(**network_inputs(batch) | {"attention_mask": None}, use_cache=False)
        states: Tensor = output.last_hidden_state
        return states

    def _decode(self, batch: Batch) -> Any:
        embeddings, features = self.network.get_input_embeddings()(batch["input_ids"]), None
        if batch["image_sources"]:
            features = batch["features"] if "features" in batch else self.image_features(batch)
            embeddings = with_images(embeddings, features[..., : embeddings.shape[2]], batch)
        inputs = self.decoder_inputs(batch, embeddings, features)
        with text_dropout(batch):
            return self.decoder(inputs_embeds=embeddings, use_cache=False, **inputs)

    def decoder_inputs(self, batch: Batch, embeddings: Tensor, features: Tensor | None) -> dict[str, Any]:
        """What the decoder takes besides the embeddings."""
        config, device = self.decoder.config, embeddings.device
        needs_no_mask = internals.attention_of(config) == PRETRAINED_DECODER
        if "owners" not in batch:
            if needs_no_mask:
                return without_mask(device)
            return {"attention_mask": decoder_masks(config, embeddings, None)} if self.shares_rows else {}
        if needs_no_mask and packs_in_one_call(device) and "branches" not in batch:
            return {"position_ids": batch["positions"], **sequence_bounds(batch["segments"], device)}
        masks = kept_apart(decoder_masks(config, embeddings, None), batch)
        return {"attention_mask": masks, "position_ids": batch["positions"]}

    def image_features(self, batch: Batch) -> Tensor:
        """Where `merges_images`: the features of the batch's images, in the order of their tokens."""
        raise NotImplementedError

    def save_processor(self, folder: Path) -> None:
        """With a template that gives the system prompt by default, so that transformers alone asks as training did."""
        template = self.processor.chat_template
        if isinstance(template, str):
            self.processor.chat_template = with_default_system(
                template, self.prompting.system, self.format.takes_images
            )
        try:
            self.processor.save_pretrained(folder)
        finally:
            self.processor.chat_template = template

    def generate(self, batch: Batch, config: Any, processors: Sequence[Any] = ()) -> Tensor:
        inputs = network_inputs(batch)
        if "features" in batch:
            inputs["mm_encoder_outputs"] = {"image": self.encoder_output(batch)}
        ids: Tensor = self.network.generate(
            **inputs, generation_config=config, logits_processor=LogitsProcessorList(processors)
        )
        return ids

    def encoder_output(self, batch: Batch) -> Any:
        """The batch's cached features, as the model's `get_image_features` would give them."""
        raise NotImplementedError

    def set_image_size(self, size: int) -> None:
        kind = self.network.config.model_type
        raise UserError(f"--image_size does not apply to {kind} models, which size images themselves.")

    def limit_pixels(self, most: int) -> str | None:
        """Other families than Qwen's use its processor too. That is saved, so transformers does the same."""
        sizing = self.processor.image_processor
        if not type(sizing).__name__.startswith("Qwen2VL"):
            return super().limit_pixels(most)
        check_one_token(most, sizing.patch_size * sizing.merge_size)
        # Its "edges" are areas. A small image is enlarged to whole tokens, which must not take it past the limit.
        sizing.size["longest_edge"] = most
        sizing.size["shortest_edge"] = min(sizing.size["shortest_edge"], most // 4)
        return None

    def image_side(self) -> list[nn.Module]:
        """The tower and the connector, which makes the tower's output many times smaller."""
        return [module for module in self.network.base_model.children() if module is not self.decoder]

    def cache_key(self) -> str | None:
        if not self.merges_images:
            return None
        config, sizing = self.network.config, self.processor.image_processor
        chosen = [getattr(config, name, None) for name in ("vision_feature_layer", "vision_feature_select_strategy")]
        # The class says whether Pillow or torchvision resizes.
        return f"{[*map(model_digest, self.image_side())]} {chosen} {type(sizing)} {sizing.to_json_string()}"


def in_groups(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Neighbours whose sizes add up to at most `most`. A larger item is a group by itself."""
    group: list[T] = []
    for item in items:
        if group and sum(map(size_of, [*group, item])) > most:
            yield group
            group = []
        group.append(item)
    yield group


def _rounded_up(side: int) -> int:
    """To a power of the square root of 2."""
    return round(math.pow(2, math.ceil(2 * math.log2(side)) / 2))


def check_one_token(pixels: int, side: int) -> None:
    if pixels < side**2:
        raise UserError(f"--max_pixels is an area, and one token has {side**2}. For 512 x 512, pass 262144.")
