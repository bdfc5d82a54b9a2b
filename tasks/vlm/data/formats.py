"""How a chat and its images become a model's input. Each family of models has a subclass of `Format`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL import Image
from torch import Tensor

from samestep.readers.image_text.schema.chats import Message, text_of
from samestep.readers.image_text.schema.rows import Example
from samestep.readers.image_text.schema.tools import CALLS, REASONING, TOOLS
from samestep.readers.images.depth import Levels
from samestep.tasks.vlm.data.batches import Prompt
from samestep.tasks.vlm.data.typed_tokens import TypedTokens
from samestep.utils.errors import UserError

_BOX_TOKENS = ("<loc", "<seg", "<|box_", "<|object_ref_")
NO_SYSTEM = "the model's chat template has no place for a system prompt; put it into the user's turn"


EXTRAS = {TOOLS: "tools", CALLS: "tool calls", REASONING: "reasoning", "tool": "tool results"}


class UnfitChat(UserError):
    """A chat that the model's template cannot write."""


@dataclass
class ImageInputs:
    """One image as a model takes it."""

    inputs: dict[str, Tensor]  # the processor's tensors, or `features` from the cache
    text: str = ""  # what a chat template's image token is expanded to
    token_types: tuple[str, ...] = ()  # the inputs that mark an image's tokens, such as token_type_ids
    grid: tuple[int, ...] = ()  # its number of tiles, or Qwen's grid of patches. A batch keeps these on the host


class Format:
    """It holds no weights, since loader workers get a copy."""

    tokenizer: Any
    default_prompt: str
    lead = ""  # begins an answer
    stop: int  # ends an answer
    image_token = "<image>"
    image_size: int | None = None  # a large JPEG need not be decoded with a longer side than this
    image_tokens = 0  # where every image has the same number
    has_system = True
    takes_images = True

    def preprocess(self, image: Image.Image | Tensor) -> ImageInputs:
        """`image` is a Pillow image, or what the model's `embed` made of one."""
        raise NotImplementedError

    def ask(self, messages: Sequence[Message], images: Sequence[ImageInputs], causal_turns: bool = False) -> Prompt:
        """`messages` end where the answer begins, and have an image part for each of `images`."""
        raise NotImplementedError

    def open_images(self, example: Example, white: Levels) -> list[Image.Image]:
        return [example.open(self.image_size, number, white) for number in range(len(example.images))]

    def tokens_of(self, width: int, height: int) -> int:
        """How many tokens an image of this size becomes."""
        return self.image_tokens

    def prompt_lengths(self, chats: Sequence[Sequence[Message]], causal_turns: bool) -> list[int]:
        """The tokens of text in what `ask` makes of each chat."""
        raise NotImplementedError

    def answer_ids(self, answers: Sequence[str]) -> list[list[int]]:
        return [
            [*ids, self.stop]
            for ids in self._ids([self.lead + self._typed.marked(answer.strip()) for answer in answers])
        ]

    def answer_after(self, before: Sequence[Message], answer: Message) -> list[int]:
        """The tokens of any answer. For one that `is_plain`, they are the `answer_ids` of its text."""
        self.check([answer])
        return self.answer_ids([text_of(answer["content"])])[0]

    def writes(self, extra: str) -> bool:
        """Whether the model's input has a place for this key of `EXTRAS`."""
        return False

    def check(self, messages: Sequence[Message]) -> None:
        held = {key for message in messages for key in (*message, message["role"])}
        for extra in EXTRAS:
            if extra in held and not self.writes(extra):
                raise unwritten(extra)

    def fix_date(self) -> None:
        """For training. Some templates write today's date, and a step must not depend on the day that it is taken."""

    def blank(self) -> ImageInputs:
        """An image that costs the tower little."""
        return self.preprocess(blank_image())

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
        text = str(self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)).strip()
        return text.removeprefix(self.lead.strip()).strip()  # such as a reasoning model's empty thought

    @cached_property
    def _typed(self) -> TypedTokens:
        """Boxes are written with special tokens, so those stay tokens."""
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        names = {*special, self.image_token}
        return TypedTokens(self.tokenizer, [name for name in names if not name.startswith(_BOX_TOKENS)])

    def _parts(self, message: Message) -> list[Message]:
        """Only a user's turn keeps its parts. Any other is one text, as an answer is learned."""
        if message["role"] != "user" or not message["content"]:
            return [{"type": "text", "text": self._typed.marked(text_of(message["content"]).strip())}]
        parts = [dict(part) for part in message["content"]]
        for part in (part for part in parts if "text" in part):
            part["text"] = self._typed.marked(self._without_marker(part["text"]))
        return parts

    def _without_marker(self, text: str) -> str:
        """People begin or end a prompt with the image's marker. The format places the image itself."""
        bare = text.strip()
        for marker in {self.image_token, Format.image_token}:
            bare = bare.removeprefix(marker).removesuffix(marker)
        return text if bare == text.strip() else bare.strip()

    def _ids(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        return self._typed.ids(texts, add_special_tokens)


def unwritten(extra: str) -> UnfitChat:
    name, fix = EXTRAS[extra], "; to learn it without, add --literal_rows" if extra in (TOOLS, REASONING) else ""
    return UnfitChat(f"it has {name}, and the model has no chat template that writes {name}{fix}")


def describe_processor(processor: Any) -> str:
    """How it sizes images and writes chats. A language model's is its tokenizer, and a new model has none."""
    if processor is None:
        return "None"
    sizing = processor.to_json_string() if hasattr(processor, "tokenizer") else ""
    return f"{sizing} {processor.chat_template}"


def is_plain(answer: Message) -> bool:
    """Whether it has only a text, without reasoning in it."""
    return not (CALLS in answer or REASONING in answer or "</think>" in text_of(answer["content"]))


def blank_image() -> Image.Image:
    return Image.new("RGB", (64, 64), "white")
