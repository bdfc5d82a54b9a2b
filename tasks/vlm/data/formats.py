"""How a chat and its images become a model's input: PaliGemma's sequence, or a chat template's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor

from samestep.readers.image_text.schema.chats import IMAGE, Message, count_images, system_of, text_message, text_of
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.vlm.data.batches import Question
from samestep.tasks.vlm.data.prompting import without_default_system
from samestep.tasks.vlm.options import BoxFormat
from samestep.utils.errors import UserError

History = Sequence[tuple[str, str]]  # the (role, text) turns before the prompt
_BOX_TOKENS = ("<loc", "<seg", "<|box_", "<|object_ref_")
NO_SYSTEM = "the model's chat template has no place for a system prompt; put it into the user's turn"


class UnfitChat(UserError):
    """A chat that the model's template cannot write."""


@dataclass
class Prompting:
    """How a model is asked. Saved with it, so that it is later asked as it was trained."""

    prompt: str = ""  # for examples that have none
    prompt_template: str = "{}"
    max_new_tokens: int = 64
    num_beams: int = 1
    length_penalty: float = 1.0
    system: str = ""  # for chats that have none
    causal_turns: bool = False  # a prefix-LM's prefix ends at a chat's first answer, and not at its last
    box_format: BoxFormat = "loc"
    box_prompt: str = ""  # for the images of a detection data set

    def __call__(self, prompt: str) -> str:
        if not prompt or prompt == self.prompt:
            return self.prompt
        before, _, after = self.prompt_template.partition("{}")
        return prompt if prompt.startswith(before) and prompt.endswith(after) else f"{before}{prompt}{after}"

    def applied(self, messages: Sequence[Message]) -> list[Message]:
        """With the system prompt, and with each user's turn that is answered in the template."""
        following = [*(message["role"] for message in messages[1:]), "assistant"]
        turns = [
            self._wrapped(message) if (message["role"], role) == ("user", "assistant") else message
            for message, role in zip(messages, following, strict=True)
        ]
        return [text_message("system", self.system), *turns] if self.system and not system_of(turns) else turns

    def _wrapped(self, message: Message) -> Message:
        text = text_of(message["content"])
        if self(text) == text:
            return message
        if not text:
            return text_message("user", self.prompt, count_images([message]))
        parts = [dict(part) for part in message["content"]]
        texts = [part for part in parts if part != IMAGE]
        before, _, after = self.prompt_template.partition("{}")
        texts[0]["text"] = before + texts[0]["text"]
        texts[-1]["text"] += after
        return message | {"content": parts}


@dataclass
class Shown:
    """One image as a model takes it."""

    inputs: dict[str, Tensor]  # the processor's tensors, or `features` from the cache
    text: str = ""  # what a chat template's image token is expanded to
    token_types: tuple[str, ...] = ()  # the inputs that mark an image's tokens, such as token_type_ids
    grid: tuple[int, ...] = ()  # its number of tiles, or Qwen's grid of patches. A batch keeps these on the host


class _Format:
    tokenizer: Any
    stop: int  # ends an answer
    image_token: str
    image_tokens = 0  # where every image has the same number
    has_system = True

    def show(self, image: Image.Image | Tensor) -> Shown:
        """`image` is a picture, or what the model's `embed` made of one."""
        raise NotImplementedError

    def ask(self, messages: Sequence[Message], shown: Sequence[Shown], causal_turns: bool = False) -> Question:
        """`messages` end where the answer begins, and have an image part for each of `shown`."""
        raise NotImplementedError

    def tokens_of(self, width: int, height: int) -> int:
        """How many tokens an image of this size becomes."""
        return self.image_tokens

    def question(self, image: Image.Image | Tensor, prompt: str, history: History = ()) -> Question:
        """About one image, which opens the first user's turn."""
        turns = [*history, ("user", prompt)]
        first = [role for role, _ in turns].index("user")
        messages = [text_message(role, text, int(place == first)) for place, (role, text) in enumerate(turns)]
        return self.ask(messages, [self.show(image)])

    def blank(self) -> Shown:
        """An image that costs the tower little."""
        return self.show(_blank_picture())

    @cached_property
    def pad(self) -> int:
        return self.stop if self.tokenizer.pad_token_id is None else int(self.tokenizer.pad_token_id)

    def decode(self, ids: list[int]) -> str:
        ids = ids[: ids.index(self.stop)] if self.stop in ids else ids
        names = self.tokenizer.convert_ids_to_tokens(ids)
        # Some tokenizers mark the location tokens as special, and `skip_special_tokens` would drop the boxes.
        hidden = [token for token, name in zip(ids, names, strict=True) if not str(name).startswith(_BOX_TOKENS)]
        dropped = set(self.tokenizer.all_special_ids).intersection(hidden)
        kept = [token for token in ids if token not in dropped]
        return str(self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)).strip()

    def _clean(self, text: str) -> str:
        """People write the image's marker into prompts. The format places the image itself."""
        return text.replace(self.image_token, "").strip()

    def _parts(self, message: Message) -> list[Message]:
        """Only a user's turn keeps its parts. Any other is one text, as an answer is learned."""
        if message["role"] != "user" or not message["content"]:
            return [{"type": "text", "text": self._clean(text_of(message["content"]))}]
        parts = [dict(part) for part in message["content"]]
        for part in parts:
            if self.image_token in part.get("text", ""):
                part["text"] = self._clean(part["text"])
        return parts

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"])


class PrefixFormat(_Format):
    """Image tokens, BOS, prefix, newline; then the suffix and EOS.

    The images that open a chat come before BOS, and any other where the chat has it.
    `preprocessing` must squash and never crop: a box is measured on the whole picture, and a question may be about
    its edge.
    """

    default_prompt = "caption en"
    image_token = "<image>"

    def __init__(self, tokenizer: Any, preprocessing: Preprocessing, image_tokens: int) -> None:
        if tokenizer.eos_token_id is None:
            raise UserError(f"{tokenizer.name_or_path} has no end-of-text token. Name a causal language model.")
        self.tokenizer, self.stop = tokenizer, tokenizer.eos_token_id
        self.preprocessing, self.image_tokens = preprocessing, image_tokens
        self.image_size = preprocessing.needed_side()
        self._last: tuple[str, list[int]] = "", []
        self.start: list[int] = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]

    def prompt_lengths(self, chats: Sequence[Sequence[Message]], causal_turns: bool) -> list[int]:
        """Without the images' tokens."""
        return [len(self.ask(chat, [], causal_turns).ids) - self.image_tokens * count_images(chat) for chat in chats]

    def answer_ids(self, answers: Sequence[str]) -> list[list[int]]:
        return [[*ids, self.stop] for ids in self._ids([self._clean(answer) for answer in answers])]

    def show(self, image: Image.Image | Tensor) -> Shown:
        if isinstance(image, Tensor):
            return Shown({"features": image[None]})
        return Shown({"pixels": torch.from_numpy(self.preprocessing(image).copy())[None]})

    def ask(self, messages: Sequence[Message], shown: Sequence[Shown], causal_turns: bool = False) -> Question:
        question, text = Question([], [each.inputs for each in shown]), ""

        def end_text() -> None:
            nonlocal text
            if text and self._last[0] != text:  # captions all share one
                self._last = text, self._ids([text])[0]
            question.ids += self._last[1] if text else []
            text = ""

        def add_image() -> None:
            end_text()
            question.image_places += range(len(question.ids), len(question.ids) + self.image_tokens)
            question.ids += [self.pad] * self.image_tokens

        first = [message["role"] for message in messages].index("user")
        opening = len(list(takewhile(IMAGE.__eq__, messages[first]["content"])))
        for _ in range(opening):
            add_image()
        question.ids += self.start
        for place, message in enumerate(messages):
            if causal_turns and message["role"] == "assistant" and place > first:
                end_text()
                question.prefix = question.prefix or len(question.ids)
                question.ids += self.answer_ids([text_of(message["content"])])[0]
                continue
            for part in self._parts(message)[opening if place == first else 0 :]:
                if part == IMAGE:
                    add_image()
                else:
                    text += part["text"]
            text += "\n"
        end_text()
        question.prefix = question.prefix or len(question.ids)
        return question


class ChatFormat(_Format):
    """The model's own chat template."""

    default_prompt = "Describe this image in one sentence."

    def __init__(self, processor: Any, image_size: int | None) -> None:
        self.processor, self.tokenizer, self.image_size = processor, processor.tokenizer, image_size
        self.image_token = str(getattr(processor, "image_token", "<image>"))
        self.saved_system = ""
        self.feature_id: int | None = None  # the token that an image's features replace
        self._probed: dict[tuple[int, int], int] = {}
        if isinstance(processor.chat_template, str):  # so that a chat can also be written without that system prompt
            processor.chat_template, self.saved_system = without_default_system(processor.chat_template)
        # What the template writes around an answer is found by giving it one.
        probe = text_message("user", "?", images=1)
        asked = self._render([probe])
        before, _, after = self._render([probe, text_message("assistant", "ANSWER")], asks=False).partition("ANSWER")
        self.lead = before.removeprefix(asked) if before.startswith(asked) else ""
        special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        self.stop = next((token for token in self._ids([after])[0] if token in special), self.tokenizer.eos_token_id)
        # Templates that do not write BOS leave it to the tokenizer.
        self.add_bos = not (self.tokenizer.bos_token and asked.startswith(self.tokenizer.bos_token))
        try:
            self.has_system = "BE BRIEF" in self._render([text_message("system", "BE BRIEF"), probe])
        except UnfitChat:
            self.has_system = False

    def prompt_lengths(self, chats: Sequence[Sequence[Message]], causal_turns: bool) -> list[int]:
        """With one token standing for each image."""
        return list(map(len, self._ids([self._render(chat) for chat in chats])))

    def answer_ids(self, answers: Sequence[str]) -> list[list[int]]:
        return [[*ids, self.stop] for ids in self._ids([self.lead + self._clean(answer) for answer in answers])]

    def show(self, image: Image.Image | Tensor, **settings: Any) -> Shown:
        settings |= {"return_text_replacement_offsets": True, "return_tensors": "pt"}
        inputs = dict(self.processor(text=[self.image_token], images=[[image]], **settings))
        ((expansion,),) = inputs.pop("text_replacement_offsets")
        token_types = tuple(name for name in inputs if name.endswith("token_type_ids"))
        of_text = ("input_ids", "attention_mask", *token_types)
        tensors = {name: value for name, value in inputs.items() if name not in of_text}
        return Shown(tensors, expansion["replacement"], token_types)

    def blank(self) -> Shown:
        is_tiled = getattr(self.processor.image_processor, "do_image_splitting", False)
        return self.show(_blank_picture(), **({"do_image_splitting": False} if is_tiled else {}))

    def ask(self, messages: Sequence[Message], shown: Sequence[Shown], causal_turns: bool = False) -> Question:
        start, *rest = self._render(messages).split(self.image_token)
        text = start + "".join(image.text + after for image, after in zip(shown, rest, strict=True))
        ids = self.tokenizer(text, add_special_tokens=self.add_bos, verbose=False)["input_ids"]
        names = shown[0].token_types if shown else ()
        per_token = {name: self.processor.create_mm_token_type_ids([ids])[0] for name in names}
        places = [place for place, token in enumerate(ids) if token == self.feature_id]
        grids = [each.grid for each in shown]
        return Question(ids, [each.inputs for each in shown], per_token, image_places=places, image_grids=grids)

    def tokens_of(self, width: int, height: int) -> int:
        """Of a family that has no formula here, the processor is given a blank picture of about that size."""
        if self.image_tokens:
            return self.image_tokens
        size = _rounded_up(width), _rounded_up(height)
        if size not in self._probed:
            self._probed[size] = len(self._ids([self.show(Image.new("RGB", size)).text])[0])
        return self._probed[size]

    def _render(self, messages: Sequence[Message], asks: bool = True) -> str:
        turns = [{"role": message["role"], "content": self._parts(message)} for message in messages]
        try:
            text = str(self.processor.apply_chat_template(turns, add_generation_prompt=asks))
        except TemplateError as error:
            raise UnfitChat(f"the model's chat template refuses it: {str(error)[:200]}") from None
        if (places := text.count(self.image_token)) != (images := count_images(messages)):
            raise UnfitChat(f"the model's chat template shows {places} of its {images} images")
        return text


Format = PrefixFormat | ChatFormat


def _rounded_up(side: int) -> int:
    """To a power of the square root of 2."""
    return round(math.pow(2, math.ceil(2 * math.log2(side)) / 2))


def _blank_picture() -> Image.Image:
    return Image.new("RGB", (64, 64), "white")
