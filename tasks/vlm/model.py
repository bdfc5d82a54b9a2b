"""What all vision-language models share, and what a family of them supplies."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, AutoProcessor

from samestep.engine import Window
from samestep.engine.toolkit import Closure, RunningStatistics
from samestep.readers.image_text.detection.records import Box
from samestep.readers.image_text.schema.chats import text_message
from samestep.tasks.common.adapters.lora import has_lora, save_adapter, weights_to_export
from samestep.tasks.common.adapters.quantization import is_quantized
from samestep.tasks.common.inference import Picture, batches, clean_texts, open_pictures
from samestep.tasks.common.objective import with_total
from samestep.tasks.common.pretrained import load_pretrained, save_model, set_dropout
from samestep.tasks.common.speedups import speed_up_layers, use_speedups
from samestep.tasks.common.speedups.last_block import last_mlp_only_at
from samestep.tasks.vlm.data.batches import Batch, Prompt
from samestep.tasks.vlm.data.formats import Format
from samestep.tasks.vlm.data.prompting import Prompting
from samestep.tasks.vlm.detection.boxes import Size, has_location_tokens
from samestep.tasks.vlm.evaluation import evaluate
from samestep.tasks.vlm.generation.confidence import confident_boxes
from samestep.tasks.vlm.generation.decoding import Sampling, generate_answers, prompt_for
from samestep.tasks.vlm.objectives.cross_entropy import Head
from samestep.tasks.vlm.objectives.next_token import NextToken
from samestep.tasks.vlm.objectives.outputs import AnswerOutputs, KnownOutputs, VlmObjective
from samestep.tasks.vlm.objectives.preference import Compared
from samestep.tasks.vlm.options import PREFERENCE_SCORES, SCORES, BoxFormat
from samestep.utils.errors import UserError
from samestep.utils.saved import write_model_config


class VisionLanguageModel(nn.Module):
    """A family supplies a `Format`, `hidden`, `generate` and the image side. `answer` is the way to use one."""

    auto_class: Any = AutoModelForImageTextToText  # loads the family's network
    processor_files = "*processor_*.json"  # an adapter's folder that has these brings its own processor
    box_format: BoxFormat = "json_1000"  # the convention of its pretraining. One that has none gets Qwen3-VL's
    question_template = "{}"  # around the rows of a question column, as in its pretraining
    objective: VlmObjective = NextToken()
    starts_trained: bool
    metric_directions: Mapping[str, Literal["min", "max"]] = {
        "loss": "min",
        "perplexity": "min",
        **dict.fromkeys((*SCORES, *PREFERENCE_SCORES), "max"),
        **dict.fromkeys(("rejected_logp", "kl"), "min"),
    }
    metric_names = tuple(metric_directions)
    processor: Any = None  # of a model in transformers' layout
    base_model: str | None = None  # the name that an adapter's weights go with
    merge_lora = True
    sampling: Sampling | None = None  # in place of greedy or beam search
    is_verified = True
    stays_sharded = True
    speedups, skips_last_mlp = True, False

    def __init__(self, network: Any, format: Format) -> None:
        super().__init__()
        self.network = network  # the transformers model that ends in logits
        self.format = format
        speed_up_layers(network)
        box_format = "loc" if has_location_tokens(format.tokenizer) else self.box_format
        self.prompting = Prompting(format.default_prompt, box_format=box_format)
        self.max_positions: int = getattr(network.config.get_text_config(), "max_position_embeddings", None) or 1 << 30

    @staticmethod
    def load_processor(name: str | Path, config: Any) -> Any:
        """What the family's constructor takes beside the network."""
        return load_pretrained(AutoProcessor, name)

    @staticmethod
    def accepts(config: Any, processor: Any) -> bool:
        """Whether a model of one of the family's types is one that this class can run."""
        return True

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

    def embed(self, images: Sequence[Image.Image], device: torch.device) -> Tensor | list[Tensor]:
        """What the embedding cache holds, [images, cached tokens, width]. `format.preprocess` takes a row of it."""
        raise NotImplementedError

    def cache_key(self) -> str | None:
        """Names all that decides `embed`. None for a model whose image side cannot be cached."""
        raise NotImplementedError

    def set_dropout(self, rate: float) -> None:
        set_dropout(self, rate)

    def set_image_size(self, size: int) -> None:
        if size != self.format.image_size:
            raise UserError(f"This model takes images of {self.format.image_size} pixels. Leave out --image_size.")

    def limit_pixels(self, most: int) -> str | None:
        """Show the model no image of a larger area. Returns a warning if its images' size cannot be chosen so."""
        if tokens := self.format.image_tokens:
            return f"--max_pixels has no effect: this model resizes every image to one size, of {tokens} tokens."
        return f"--max_pixels has no effect on {self.network.config.model_type} models, whose processor sizes images."

    @property
    def decoder(self) -> Any:
        return self.network.get_decoder()

    @property
    def shares_rows(self) -> bool:
        """Whether `hidden` takes a batch with sequence packing, or with two answers after one prompt."""
        return False

    def forward(self, batch: Batch, by_token: bool = False, by_answer: bool = False) -> dict[str, Tensor]:
        """`by_token` adds each answer token's own loss, under that name. `by_answer` gives `Compared` and no loss."""
        if by_answer:
            return Compared.of(self, batch)._asdict()
        if not by_token:
            return with_total(self.objective.terms(self, batch))
        once = KnownOutputs(self, batch, self.outputs(batch), self.speedups)
        return with_total(self.objective.terms(once, batch)) | {"by_token": -once.known.log_probabilities()}

    def count(self, batch: Batch) -> Mapping[str, float]:
        return self.objective.count(batch)

    @property
    def plan_window(self) -> Callable[[Window], list[Closure]] | None:
        """Only an objective whose loss is no mean has one."""
        return getattr(self.objective, "plan_window", None)

    def outputs(self, batch: Batch) -> AnswerOutputs:
        positions = batch["answer_positions"]
        statistics = RunningStatistics(self.image_tower) if batch.get("has_dummy_image") else None
        read = batch["read_positions" if "read_positions" in batch else "answer_positions"]
        with last_mlp_only_at(self.decoder, read) if self.skips_last_mlp else nullcontext():
            hidden, head = self.hidden_and_head(batch)
        if statistics is not None:  # BatchNorm must not learn from the dummy image
            statistics.restore()
        return AnswerOutputs(hidden.flatten(0, 1).index_select(0, positions), head, batch["answer_ids"])

    def hidden_and_head(self, batch: Batch) -> tuple[Tensor, Head]:
        return self.hidden(batch), Head.of(self.network)

    def count_work(self, batch: Batch) -> dict[str, int]:
        """The tokens of images, prompts and answers, without padding."""
        images = 0 if batch.get("has_dummy_image") else len(batch["image_sources"])
        return {"tokens": int(batch["attention_mask"].sum()), "images": images}

    def compile_targets(self) -> list[nn.Module]:
        """Masks and the loss stay outside: the loss's slices are a Python loop whose length varies."""
        return [self.image_tower, self.decoder]

    def evaluate(self, evaluation: Any) -> dict[str, float]:
        use_speedups(self, evaluation.args.speedups)  # a model that was loaded for the test has not seen the options
        # Generation's growing cache would be compiled again and again.
        compiled = evaluation.args.compile
        with torch.compiler.set_stance("force_eager") if compiled else nullcontext():
            return evaluate(evaluation, self)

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
        images: Picture | Iterable[Picture] | None,
        prompts: str | Sequence[str] = "",
        batch_size: int = 8,
        first: int = 0,
    ) -> list[str]:
        """The text for each Pillow image or path. An empty prompt stands for the one of the model's training.

        With None for the images, each prompt is asked by itself. A sampled answer depends on its number, which counts
        from `first`.
        """
        if images is None:
            alone = (prompt_for(self, [text_message("user", text)], []) for text in clean_texts(prompts))
            numbered = (replace(prompt, number=number) for number, prompt in enumerate(alone, first))
            return list(generate_answers(self, numbered, batch_size))
        return list(generate_answers(self, (prompt for prompt, _ in self._asked(images, prompts, first)), batch_size))

    def detect(
        self, images: Picture | Iterable[Picture], prompts: str | Sequence[str] = "", batch_size: int = 8
    ) -> list[list[Box]]:
        """The boxes in each image's answer, with their confidence. `box.pixels(image.size)` gives a box in pixels."""
        found: list[list[Box]] = []
        for group in batches(self._asked(images, prompts, first=0), batch_size):
            asked, sizes = zip(*group, strict=True)
            answers = generate_answers(self, asked, batch_size)
            found += confident_boxes(self, zip(asked, answers, sizes, strict=True), batch_size)
        return found

    def _asked(
        self, images: Picture | Iterable[Picture], prompts: str | Sequence[str], first: int
    ) -> Iterator[tuple[Prompt, Size]]:
        opened, texts = open_pictures(images, self.format.image_size, self.prompting.white), clean_texts(prompts)
        pairs = zip(opened, cycle(texts)) if isinstance(prompts, str) else zip(opened, texts, strict=True)
        for number, (image, text) in enumerate(pairs, first):
            prompt = prompt_for(self, [text_message("user", text, images=1)], [image])
            yield replace(prompt, number=number), image.size

    def on_device(self, batch: Batch) -> Batch:
        device = self.network.get_output_embeddings().weight.device
        return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}
