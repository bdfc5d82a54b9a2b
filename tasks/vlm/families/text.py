"""Causal language models, which take chats without images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from samestep.readers.image_text.schema.chats import Message, count_images, text_of
from samestep.tasks.common.pretrained import load_pretrained
from samestep.tasks.vlm.data.batches import Batch, text_dropout
from samestep.tasks.vlm.data.formats import ImageInputs, UnfitChat
from samestep.tasks.vlm.families.chat import ChatFormat, ChatModel
from samestep.tasks.vlm.families.masks import attends_in_full
from samestep.tasks.vlm.generation.shared_start import cache_of_shared_start
from samestep.utils.errors import UserError

# For a base model, which has none. It is saved with the tuned model.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' }}{{ '\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)
_NO_IMAGES = "this is a language model, which takes no images; for those, name one such as SmolVLM"


class TextFormat(ChatFormat):
    """Its processor is the tokenizer."""

    default_prompt = ""
    takes_images = False

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.add_bos = False  # as a tokenizer's `apply_chat_template` leaves that to the template

    def preprocess(self, image: Image | Tensor, **settings: Any) -> ImageInputs:
        raise UnfitChat(_NO_IMAGES)

    def check(self, messages: Sequence[Message]) -> None:
        if count_images(messages):
            raise UnfitChat(_NO_IMAGES)
        super().check(messages)

    def _content(self, message: Message) -> str:
        return text_of(self._parts(message))


class TextModel(ChatModel):
    auto_class = AutoModelForCausalLM
    format_class = TextFormat
    processor_files = "tokenizer_config.json"
    merges_images = True  # there are none, so that all of the decoder's inputs are made here

    @staticmethod
    def load_processor(name: str | Path, config: Any) -> Any:
        tokenizer = load_pretrained(AutoTokenizer, name)
        if not tokenizer.chat_template and tokenizer.eos_token is None:
            raise UserError(f"{name} has no chat template and no end-of-text token. Name its instruction-tuned form.")
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        return tokenizer

    def hidden(self, batch: Batch) -> Tensor:
        if self.shares_rows:
            return super().hidden(batch)
        with text_dropout(batch):  # such a decoder may do more to its ids than look them up
            states: Tensor = self.decoder(input_ids=batch["input_ids"], use_cache=False).last_hidden_state
        return states

    def generate(self, batch: Batch, config: Any, processors: Sequence[Any] = ()) -> Tensor:
        if config.num_beams == 1 and self.shares_rows and attends_in_full(self.decoder.config):
            cache = cache_of_shared_start(self.decoder, batch["input_ids"], batch["attention_mask"])
            batch = batch if cache is None else batch | {"cache": cache}
        return super().generate(batch, config, processors)

    @property
    def image_tower(self) -> nn.Module:
        return nn.Identity()

    def image_side(self) -> list[nn.Module]:
        return []

    def compile_targets(self) -> list[nn.Module]:
        return [self.decoder]

    def cache_key(self) -> None:
        return None

    def set_image_size(self, size: int) -> None:
        raise UserError("--image_size does not apply to a language model, which takes no images. Leave it out.")

    def limit_pixels(self, most: int) -> str:
        return "--max_pixels has no effect on a language model, which takes no images."
