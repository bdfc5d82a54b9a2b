"""What all vision-language models share: the loss on the answer's tokens, and answering in batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import GenerationConfig

from samestep.engine import dropout_keys
from samestep.engine.toolkit import RunningStatistics, derive_seed, example_keys
from samestep.readers.image_text.detection.records import Box
from samestep.readers.image_text.schema.chats import Message, system_of, text_message
from samestep.tasks.common.adapters.lora import has_lora, save_adapter, weights_to_export
from samestep.tasks.common.adapters.quantization import is_quantized
from samestep.tasks.common.inference import Picture, batches, clean_texts, open_pictures
from samestep.tasks.common.pretrained import quiet_transformers, save_model, set_dropout
from samestep.tasks.common.speedups import use_speedups
from samestep.tasks.common.speedups.last_block import last_mlp_only_at
from samestep.tasks.common.speedups.onednn_linear import speed_up_linear_layers
from samestep.tasks.vlm.data.batches import Batch as Batch
from samestep.tasks.vlm.data.batches import Question, pack
from samestep.tasks.vlm.data.formats import NO_SYSTEM, Format, Prompting, UnfitChat
from samestep.tasks.vlm.detection.boxes import Size, own_box_format
from samestep.tasks.vlm.evaluation import evaluate
from samestep.tasks.vlm.generation.confidence import confident_boxes
from samestep.tasks.vlm.generation.sampling import Sampling
from samestep.tasks.vlm.objectives.cross_entropy import (
    Head,
    log_probabilities,
    plain_cross_entropy,
    summed_cross_entropy,
)
from samestep.tasks.vlm.options import SCORES
from samestep.utils.errors import UserError
from samestep.utils.saved import write_model_config


class VisionLanguageModel(nn.Module):
    """A kind of model supplies `hidden`, `generate` and the image side. `answer` is the way to use one."""

    starts_trained: bool
    metric_directions: Mapping[str, Literal["min", "max"]] = {
        "loss": "min",
        "perplexity": "min",
        **dict.fromkeys(SCORES, "max"),
    }
    metric_names = tuple(metric_directions)
    processor: Any = None  # of a model in transformers' layout
    base_model: str | None = None  # the name that an adapter's weights go with
    merge_lora = True
    sampling: Sampling | None = None  # in place of greedy or beam search
    stays_sharded = True
    speedups, skips_last_mlp = True, False

    def __init__(self, network: Any, format: Format) -> None:
        super().__init__()
        self.network = network  # the transformers model that ends in logits
        self.format = format
        speed_up_linear_layers(network)
        self.prompting = Prompting(format.default_prompt, box_format=own_box_format(network.config, format.tokenizer))

    def hidden(self, batch: Batch) -> Tensor:
        """The decoder's last states, [batch, tokens, width]."""
        raise NotImplementedError

    def generate(self, batch: Batch, config: Any, processors: Sequence[Any] = ()) -> Tensor:
        """The batch's `input_ids`, each followed by its new tokens. `processors` change the logits at each token."""
        raise NotImplementedError

    @property
    def image_tower(self) -> nn.Module:
        tower: nn.Module = self.network.get_encoder(modality="image")
        return tower

    def image_side(self) -> list[nn.Module]:
        """What `--freeze image` freezes, and the embedding cache stands in for."""
        return [self.image_tower]

    def tower_without_projector(self) -> list[nn.Module]:
        return [self.image_tower]

    def text_side(self) -> list[nn.Module]:
        return [self.decoder, self.network.get_input_embeddings(), self.network.get_output_embeddings()]

    @property
    def cached_tokens(self) -> int:
        return self.format.image_tokens

    def embed(self, pictures: Sequence[Image.Image], device: torch.device) -> Tensor | list[Tensor]:
        """What the embedding cache holds, [pictures, cached tokens, width]. `format.show` takes a row of it."""
        raise NotImplementedError

    def cache_key(self) -> str | None:
        """Names all that decides `embed`. None for a model whose image side cannot be cached."""
        raise NotImplementedError

    def set_dropout(self, rate: float) -> None:
        set_dropout(self, rate)

    def limit_pixels(self, most: int) -> bool:
        """Show the model no image of a larger area. False if its images' size cannot be chosen in this way."""
        return False

    @property
    def decoder(self) -> Any:
        return self.network.get_decoder()

    @property
    def max_positions(self) -> int:
        return int(getattr(self.network.config.get_text_config(), "max_position_embeddings", None) or 1 << 30)

    @property
    def shares_rows(self) -> bool:
        """Whether `hidden` takes a batch with sequence packing."""
        return False

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        positions = batch["answer_positions"]
        statistics = RunningStatistics(self.image_tower) if batch.get("has_filler") else None
        with last_mlp_only_at(self.decoder, positions) if self.skips_last_mlp else nullcontext():
            hidden, head = self.hidden_and_head(batch)
        if statistics is not None:  # BatchNorm must not learn from the filler's blank image
            statistics.restore()
        loss = summed_cross_entropy if self.speedups else plain_cross_entropy
        total = loss(hidden.flatten(0, 1).index_select(0, positions), batch["answer_ids"], head)
        return {"loss": total / max(self.count(batch), 1)}

    def answer_log_probabilities(self, batch: Batch) -> Tensor:
        """Of each of the batch's `answer_ids`."""
        hidden = self.hidden(batch).flatten(0, 1).index_select(0, batch["answer_positions"])
        return log_probabilities(hidden, batch["answer_ids"], Head.of(self.network))

    def hidden_and_head(self, batch: Batch) -> tuple[Tensor, Head]:
        return self.hidden(batch), Head.of(self.network)

    def count(self, batch: Batch) -> int:
        return len(batch["answer_ids"])

    def count_work(self, batch: Batch) -> dict[str, int]:
        """The tokens of images, prompts and answers, without padding."""
        images = 0 if batch.get("has_filler") else len(batch["image_sources"])
        return {"tokens": int(batch["attention_mask"].sum()), "images": images}

    def compile_targets(self) -> list[nn.Module]:
        """Masks and the loss stay outside: the loss's slices are a Python loop whose length varies."""
        return [self.image_tower, self.decoder]

    def evaluate(self, evaluation: Any) -> dict[str, float]:
        use_speedups(self, evaluation.args.speedups)  # a model that was loaded for the test has not seen the options
        # Generation's growing cache would be compiled again and again.
        compiled = evaluation.args.compile
        with torch.compiler.set_stance("force_eager") if compiled else nullcontext():
            return evaluate(evaluation, self, self.answer_all, partial(confident_boxes, self))

    def export(self, folder: Path) -> None:
        """In transformers' own layout, with a LoRA adapter beside it or in its place."""
        places = [folder]
        if self.merge_lora:
            save_model(self.network, folder, weights_to_export(self.network))
        if has_lora(self.network) and self.base_model is not None:
            places += [folder / "adapter"] if self.merge_lora else []
            save_adapter(self.network, places[-1], self.base_model)
        quantized = {"trained_in_4bit": True} if is_quantized(self.network) else {}
        for place in places:
            self.save_processor(place)
            write_model_config(place, "vlm", layout="whole", prompting=asdict(self.prompting), **quantized)

    def save_processor(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)

    def answer(
        self,
        images: Picture | Iterable[Picture],
        prompts: str | Sequence[str] = "",
        batch_size: int = 8,
        first: int = 0,
    ) -> list[str]:
        """The text for each Pillow image or path. An empty prompt stands for the one of the model's training.

        A sampled answer depends on its image's number, which counts from `first`.
        """
        return list(self.answer_all((question for question, _ in self._asked(images, prompts, first)), batch_size))

    def detect(
        self, images: Picture | Iterable[Picture], prompts: str | Sequence[str] = "", batch_size: int = 8
    ) -> list[list[Box]]:
        """The boxes in each image's answer, with their confidence. `box.pixels(image.size)` gives a box in pixels."""
        found: list[list[Box]] = []
        for group in batches(self._asked(images, prompts, first=0), batch_size):
            questions, sizes = zip(*group, strict=True)
            answers = self.answer_all(questions, batch_size)
            found += confident_boxes(self, zip(questions, answers, sizes, strict=True), batch_size)
        return found

    def _asked(
        self, images: Picture | Iterable[Picture], prompts: str | Sequence[str], first: int
    ) -> Iterator[tuple[Question, Size]]:
        pictures, texts = open_pictures(images, self.format.image_size), clean_texts(prompts)
        pairs = zip(pictures, cycle(texts)) if isinstance(prompts, str) else zip(pictures, texts, strict=True)
        for number, (picture, text) in enumerate(pairs, first):
            yield replace(self.ask([text_message("user", text, images=1)], [picture]), number=number), picture.size

    def ask(self, messages: Sequence[Message], pictures: Sequence[Image.Image]) -> Question:
        """A chat that ends before its answer, with a picture for each image part, as training would have put it."""
        messages = self.prompting.applied(messages)
        if system_of(messages) and not self.format.has_system:
            raise UnfitChat(NO_SYSTEM)
        return self.format.ask(messages, list(map(self.format.show, pictures)), self.prompting.causal_turns)

    def answer_all(self, questions: Iterable[Question], batch_size: int) -> Iterator[str]:
        for group in batches(questions, batch_size):
            room = [min(self.prompting.max_new_tokens, self.max_positions - len(each.ids)) for each in group]
            if min(room) < 1:
                raise UserError(f"A prompt and its image fill the model's {self.max_positions} positions. Shorten it.")
            # A prompt near the model's limit must not shorten the answers of its neighbours.
            for part, tokens in (
                [(group, room[0])] if len(set(room)) == 1 else zip(([q] for q in group), room, strict=True)
            ):
                yield from self._answer(part, tokens)

    def on_device(self, batch: Batch) -> Batch:
        device = self.network.get_output_embeddings().weight.device
        return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}

    @torch.no_grad()
    def _answer(self, questions: list[Question], max_new_tokens: int) -> list[str]:
        batch = self.on_device(pack(questions, None, self.format.pad))
        processors = self.sampling.processors([each.number for each in questions]) if self.sampling else []
        beams = 1 if self.sampling else self.prompting.num_beams
        config = GenerationConfig(
            max_new_tokens=max_new_tokens,
            num_beams=beams,
            length_penalty=self.prompting.length_penalty if beams > 1 else 1.0,
            do_sample=False,
            use_cache=True,
            repetition_penalty=1.0,  # a model's own would count the padding, and tie an answer to its batch
            eos_token_id=self.format.stop,
            pad_token_id=self.format.pad,
        )
        with quiet_transformers():
            written = self.generate(batch, config, processors)[:, batch["input_ids"].shape[1] :]
        return [self.format.decode(ids) for ids in written.tolist()]

    @torch.no_grad()
    def check_head(self, name: str) -> None:
        """The loss makes its own logits, so a model that makes them another way would be trained wrongly."""
        ids, training = torch.arange(1, 4)[None], self.network.training
        self.network.eval()
        try:
            ours = Head.of(self.network).logits(self.decoder(input_ids=ids, use_cache=False).last_hidden_state)
            theirs = self.network(input_ids=ids, use_cache=False).logits
            same = ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3)
        except (AttributeError, TypeError, ValueError):
            same = False
        self.network.train(training)
        if not same:
            raise UserError(
                f"{name} does not end in a decoder and one linear layer, so samestep cannot compute its loss. "
                "Name a decoder-only model, such as one of the Gemma, Llama, Qwen or GPT-2 families."
            )


def text_dropout(batch: Batch) -> AbstractContextManager[None]:
    """Around the decoder, whose rows are not the examples."""
    return dropout_keys("text", _sequence_keys(batch), batch.get("positions"), batch.get("owners"))


def image_keys(batch: Batch) -> Tensor | None:
    """For the image side's dropout, one for each image. None where dropout is not keyed."""
    if (keys := _sequence_keys(batch)) is None:
        return None
    return torch.tensor([derive_seed(int(keys[sequence]), number) for sequence, number in batch["image_sources"]])


def _sequence_keys(batch: Batch) -> Tensor | None:
    """`examples` has each sequence's example in the micro-batch, and its number among that example's sequences."""
    if (keys := example_keys()) is None or "examples" not in batch:
        return keys
    return torch.tensor([derive_seed(int(keys[example]), number) for example, number in batch["examples"]])
