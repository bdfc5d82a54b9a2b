"""How an image, a prompt and an answer become a model's input: PaliGemma's sequence, or a chat template's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from samestep.tasks.common.pixels import Preprocessing
from samestep.utils.errors import UserError

History = Sequence[tuple[str, str]]  # the (role, text) turns before the prompt


@dataclass
class Prompting:
    """How a model is asked. Saved with it, so that it is later asked as it was trained."""

    prompt: str = ""  # for examples that have none
    prompt_template: str = "{}"
    max_new_tokens: int = 64
    num_beams: int = 1
    length_penalty: float = 1.0

    def __call__(self, prompt: str) -> str:
        if not prompt or prompt == self.prompt:
            return self.prompt
        before, _, after = self.prompt_template.partition("{}")
        return prompt if prompt.startswith(before) and prompt.endswith(after) else f"{before}{prompt}{after}"


@dataclass
class Question:
    """An image and a prompt as a model takes them."""

    ids: list[int]  # with the places of the image's tokens
    image: dict[str, Tensor]  # joined along their first dimension in a batch
    per_token: dict[str, list[int]]  # a processor's other outputs that run along `ids`


class _Format:
    tokenizer: Any
    stop: int  # ends an answer
    image_token: str
    image_tokens = 0  # where every image has the same number

    @cached_property
    def pad(self) -> int:
        return self.stop if self.tokenizer.pad_token_id is None else int(self.tokenizer.pad_token_id)

    def decode(self, ids: list[int]) -> str:
        ids = ids[: ids.index(self.stop)] if self.stop in ids else ids
        names = self.tokenizer.convert_ids_to_tokens(ids)
        # Some tokenizers mark the location tokens as special, and `skip_special_tokens` would drop the boxes.
        hidden = [token for token, name in zip(ids, names, strict=True) if not str(name).startswith(("<loc", "<seg"))]
        dropped = set(self.tokenizer.all_special_ids).intersection(hidden)
        kept = [token for token in ids if token not in dropped]
        return str(self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)).strip()

    def _clean(self, text: str) -> str:
        """People write the image's marker into prompts. The format places the image itself."""
        return text.replace(self.image_token, "").strip()

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"])


class PrefixFormat(_Format):
    """Image tokens, BOS, prefix, newline; then the suffix and EOS.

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
        self._last: tuple[Any, list[int]] = None, []
        self.start: list[int] = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]

    def prompt_ids(self, prompts: Sequence[tuple[str, History]]) -> list[list[int]]:
        turns = ([*(text for _, text in history), prompt] for prompt, history in prompts)
        texts = ["".join(f"{self._clean(text)}\n" for text in each) for each in turns]
        return [self.start + ids for ids in self._ids(texts)]

    def answer_ids(self, answers: Sequence[str]) -> list[list[int]]:
        return [[*ids, self.stop] for ids in self._ids([self._clean(answer) for answer in answers])]

    def question(self, image: Image.Image | Tensor, prompt: str, history: History = ()) -> Question:
        """`image` is a picture, or the cached features of one."""
        if self._last[0] != (prompt, history):  # captions all share one
            self._last = (prompt, history), [self.pad] * self.image_tokens + self.prompt_ids([(prompt, history)])[0]
        ids = self._last[1]
        if isinstance(image, Tensor):
            return Question(ids, {"features": image[None]}, {})
        return Question(ids, {"pixels": torch.from_numpy(self.preprocessing(image).copy())[None]}, {})


class ChatFormat(_Format):
    """The model's own chat template, with the image at the start of the first user turn."""

    default_prompt = "Describe this image in one sentence."

    def __init__(self, processor: Any, image_size: int | None) -> None:
        self.processor, self.tokenizer, self.image_size = processor, processor.tokenizer, image_size
        self.image_token = str(getattr(processor, "image_token", "<image>"))
        # What the template writes around an answer is found by giving it one.
        asked = self._render([("user", "?")], add_generation_prompt=True)
        before, _, after = self._render([("user", "?"), ("assistant", "ANSWER")]).partition("ANSWER")
        self.lead = before.removeprefix(asked) if before.startswith(asked) else ""
        special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        self.stop = next((token for token in self._ids([after])[0] if token in special), self.tokenizer.eos_token_id)
        # Templates that do not write BOS leave it to the tokenizer.
        self.add_bos = not (self.tokenizer.bos_token and asked.startswith(self.tokenizer.bos_token))

    def prompt_ids(self, prompts: Sequence[tuple[str, History]]) -> list[list[int]]:
        """With one token standing for the image."""
        return self._ids([self._ask(prompt, history) for prompt, history in prompts])

    def answer_ids(self, answers: Sequence[str]) -> list[list[int]]:
        return [[*ids, self.stop] for ids in self._ids([self.lead + self._clean(answer) for answer in answers])]

    def question(self, image: Image.Image | Tensor, prompt: str, history: History = ()) -> Question:
        """`image` is a picture, or what `ChatModel.embed` made of one."""
        text = self._ask(prompt, history)
        if isinstance(image, Tensor):
            rows, columns = image[0, :2].int().tolist()
            tiles = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
            ids = self.tokenizer(text.replace(self.image_token, tiles), add_special_tokens=self.add_bos)
            return Question(ids["input_ids"], {"features": image[1 : 1 + tiles.count(self.image_token)]}, {})
        inputs = dict(
            self.processor(text=[text], images=[[image]], add_special_tokens=self.add_bos, return_tensors="pt")
        )
        ids = inputs.pop("input_ids")
        inputs.pop("attention_mask", None)
        per_token = {name: inputs.pop(name)[0].tolist() for name in list(inputs) if name.endswith("token_type_ids")}
        return Question(ids[0].tolist(), inputs, per_token)

    def _ask(self, prompt: str, history: History) -> str:
        return self._render([*history, ("user", prompt)], add_generation_prompt=True)

    def _render(self, turns: History, add_generation_prompt: bool = False) -> str:
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": self._clean(text)}]} for role, text in turns
        ]
        next(message for message in messages if message["role"] == "user")["content"].insert(0, {"type": "image"})
        return str(self.processor.apply_chat_template(messages, add_generation_prompt=add_generation_prompt))


Format = PrefixFormat | ChatFormat


def pack(questions: Sequence[Question], answers: Sequence[list[int]] | None, pad: int) -> dict[str, Any]:
    """One batch. With answers it is padded on the right, for the loss; without, on the left, for generation."""
    tails = [[] for _ in questions] if answers is None else answers
    # An answer's last token is only predicted, so it is not an input.
    rows = [question.ids + tail[:-1] for question, tail in zip(questions, tails, strict=True)]
    width = max(map(len, rows))
    ids, mask, prompt = (
        np.full((len(rows), width), pad),
        np.zeros((len(rows), width), int),
        np.zeros((len(rows), width), bool),
    )
    per_token = {name: np.zeros_like(mask) for name in questions[0].per_token}
    positions: list[int] = []
    for number, (question, row, tail) in enumerate(zip(questions, rows, tails, strict=True)):
        start = width - len(row) if answers is None else 0
        end = start + len(question.ids)
        ids[number, start : start + len(row)], mask[number, start : start + len(row)] = row, 1
        prompt[number, start:end] = True
        for name, values in question.per_token.items():
            per_token[name][number, start:end] = values
        # The prompt's last position predicts the answer's first token.
        positions.extend(range(number * width + end - 1, number * width + end - 1 + len(tail)))
    arrays = {"input_ids": ids, "attention_mask": mask, "in_prompt": prompt, **per_token}
    return {
        **{name: torch.from_numpy(array) for name, array in arrays.items()},
        **{name: _join([question.image[name] for question in questions]) for name in questions[0].image},
        "answer_positions": torch.tensor(positions, dtype=torch.long),  # into [batch * tokens]
        "answer_ids": torch.tensor([token for tail in tails for token in tail], dtype=torch.long),
    }


def _join(tensors: list[Tensor]) -> Tensor:
    """Images with fewer tiles are filled with zeros, as the processors do."""
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        return torch.cat(tensors)
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    filled = []
    for tensor in tensors:
        missing = [n for have, want in zip(tensor.shape[:0:-1], shape[::-1], strict=True) for n in (0, want - have)]
        filled.append(torch.nn.functional.pad(tensor, missing) if any(missing) else tensor)
    return torch.cat(filled)
