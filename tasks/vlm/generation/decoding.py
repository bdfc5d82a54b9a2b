"""Answering prompts in batches, by greedy search, beam search or sampling."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import GenerationConfig, TopPLogitsWarper

from samestep.engine.toolkit import derive_seed
from samestep.readers.image_text.schema.chats import Message, system_of
from samestep.tasks.common.inference import batches
from samestep.tasks.common.pretrained import quiet_transformers
from samestep.tasks.vlm.data.batches import Batch, Prompt, pack
from samestep.tasks.vlm.data.formats import NO_SYSTEM, Format, UnfitChat
from samestep.tasks.vlm.data.prompting import Prompting
from samestep.tasks.vlm.objectives.outputs import Predicts
from samestep.utils.errors import UserError


@dataclass(frozen=True)
class Sampling:
    """An answer depends on the seed and its prompt's number, and not on the rest of its batch."""

    temperature: float
    top_p: float = 1.0
    seed: int = 0

    def processors(self, numbers: Sequence[int]) -> list[Callable[[Tensor, Tensor], Tensor]]:
        """For one call of greedy `generate`, whose rows are the prompts of these numbers.

        The largest of the logits plus Gumbel noise is a sample from their softmax. transformers' own sampling draws
        for the batch from one generator.
        """
        # On the host, so that the noise is the same on any device.
        generators = [torch.Generator().manual_seed(derive_seed(self.seed, "answer", number)) for number in numbers]

        def scale(_: Tensor, scores: Tensor) -> Tensor:
            # With the best at 0, no temperature is small enough to overflow.
            return (scores - scores.amax(1, keepdim=True)) / max(self.temperature, 1e-20)

        def add_noise(_: Tensor, scores: Tensor) -> Tensor:
            uniform = torch.stack([torch.rand(scores.shape[1], generator=each) for each in generators])
            return scores - (-uniform.to(scores.device).clamp(min=1e-20).log()).log()

        nucleus = [TopPLogitsWarper(self.top_p)] if self.top_p < 1 else []
        return [scale, *nucleus, add_noise]


class Generates(Predicts, Protocol):
    """What generation needs of a `VisionLanguageModel`."""

    format: Format
    prompting: Prompting
    processor: Any
    sampling: Sampling | None
    max_positions: int

    def on_device(self, batch: Batch) -> Batch: ...

    def generate(self, batch: Batch, config: Any, processors: Sequence[Any] = ()) -> Tensor: ...


def prompt_for(model: Generates, messages: Sequence[Message], images: Sequence[Image]) -> Prompt:
    """A chat that ends before its answer, with an image for each image part, as training would have put it."""
    messages = model.prompting.applied(messages)
    if system_of(messages) and not model.format.has_system:
        raise UnfitChat(NO_SYSTEM)
    return model.format.ask(messages, list(map(model.format.preprocess, images)), model.prompting.causal_turns)


def generate_answers(model: Generates, prompts: Iterable[Prompt], batch_size: int) -> Iterator[str]:
    for group in batches(prompts, batch_size):
        room = [min(model.prompting.max_new_tokens, model.max_positions - len(each.ids)) for each in group]
        if min(room) < 1:
            raise UserError(f"A prompt and its image fill the model's {model.max_positions} positions. Shorten it.")
        if len(set(room)) == 1:
            yield from _answer(model, group, room[0])
        else:  # a prompt near the model's limit must not shorten the answers of its neighbours
            for prompt, tokens in zip(group, room, strict=True):
                yield from _answer(model, [prompt], tokens)


@torch.no_grad()
def _answer(model: Generates, prompts: list[Prompt], max_new_tokens: int) -> list[str]:
    batch = model.on_device(pack(prompts, None, model.format.pad))
    processors = model.sampling.processors([each.number for each in prompts]) if model.sampling else []
    beams = 1 if model.sampling else model.prompting.num_beams
    config = GenerationConfig(
        max_new_tokens=max_new_tokens,
        num_beams=beams,
        length_penalty=model.prompting.length_penalty if beams > 1 else 1.0,
        do_sample=False,
        use_cache=True,
        repetition_penalty=1.0,  # a model's own would count the padding, and tie an answer to its batch
        eos_token_id=model.format.stop,
        pad_token_id=model.format.pad,
    )
    with quiet_transformers():
        written = model.generate(batch, config, processors)[:, batch["input_ids"].shape[1] :]
    return [model.format.decode(ids) for ids in written.tolist()]
