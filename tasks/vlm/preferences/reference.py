"""The model that a run begins with is its reference. What is needed of it is computed once, into the cache.

A script builds that model also when it resumes, and the checkpoint is loaded only later. So an emptied cache is filled
again with the same numbers, and no second model is ever held.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from samestep.engine.toolkit import (
    different_run,
    identifying_values,
    on_main,
    running_alone,
    tensors_digest,
    to_device,
)
from samestep.readers.splits.names import split_word
from samestep.tasks.common.towers.embedding_cache import fill_cache
from samestep.tasks.vlm.data.formats import describe_processor
from samestep.tasks.vlm.data.preferences import PreferenceDataset
from samestep.tasks.vlm.evaluation import shown_groups
from samestep.tasks.vlm.generation.decoding import generate_answers
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.objectives.preference import Compared
from samestep.tasks.vlm.options import VlmOptions
from samestep.utils.files import read_json
from samestep.utils.logger import Logger
from samestep.utils.outputs import write_run_file
from samestep.utils.outputs.runs import REFERENCE

# Not the micro-batch size: a batch decides the rounding, and that size may change when a run resumes.
_TOKENS_AT_ONCE, _ANSWERS_AT_ONCE = 4096, 4
_ROWS_IN_A_CHUNK = 128
_OF_GENERATION = ("max_new_tokens", "num_beams", "length_penalty")


@dataclass
class Reference:
    model: VisionLanguageModel
    args: VlmOptions
    logger: Logger

    @cached_property
    def weights(self) -> str:
        """A new adapter adds nothing yet, so its random half does not count."""
        state = self.model.state_dict()
        if not any(each.any() for name, each in state.items() if ".lora_B." in name):
            state = {name: each for name, each in state.items() if ".lora_" not in name}
        return tensors_digest(identifying_values(self.model, state))

    def check_unchanged(self) -> None:
        """A checkpoint has only what has been trained, so nothing else would notice another starting model."""
        folder, accelerator = self.logger.folder, self.logger.accelerator
        stored = on_main(accelerator, lambda: read_json(folder / REFERENCE), f"read {folder}")
        if self.args.resumes and stored.get("weights", self.weights) != self.weights:
            start = self.args.pretrained_weights or self.args.model
            raise different_run(folder, f"its reference is {start} as it was when the run began, and that has changed")
        record = json.dumps({"weights": self.weights}) + "\n"
        self.logger.once_accepted.append(partial(write_run_file, folder, REFERENCE, record))

    def complete(self, datasets: dict[str, PreferenceDataset], scores: bool) -> None:
        """Give each its `answers_before` and, with `scores`, its `reference`. All processes call this."""
        with running_alone(self.model.eval(), self.logger.accelerator):
            for name, dataset in datasets.items():
                ids = dataset.content_ids()
                if scores:
                    dataset.reference = self._log_probabilities(dataset, ids, split_word(name))
                most = None if name.startswith("test") else self.args.val_answers
                if name != "train" and (shown := [group[0] for group in shown_groups(dataset, most)]):
                    dataset.answers_before = self._answers(dataset, shown, ids[shown], split_word(name))

    def _log_probabilities(self, dataset: PreferenceDataset, ids: np.ndarray, split: str) -> np.ndarray:
        def read(index: int) -> tuple[int, list[Any]]:
            return index, dataset.images(index)

        def score(examples: list[tuple[int, list[Any]]]) -> Tensor:
            found = torch.empty(len(examples), 2)
            for places in _of_like_length([dataset.lengths[index] for index, _ in examples]):
                batch = dataset.encoder.collate([dataset.with_images(*examples[place]) for place in places])
                compared = Compared.of(self.model, to_device(batch, self.logger.accelerator.device))
                found[places] = compared.log_probabilities.float().cpu()
            return found

        cache = fill_cache(
            f"log-probabilities {self._key(dataset)}",
            ids,
            score,
            self.logger.accelerator,
            self.logger,
            f"{split} answers",
            _ROWS_IN_A_CHUNK,
            read,
            self.args.num_workers,
            results="starting model's scores",
        )
        return np.stack([cache[each] for each in ids.tolist()])

    def _answers(self, dataset: PreferenceDataset, shown: list[int], ids: np.ndarray, split: str) -> dict[int, str]:
        """The cache holds rows of numbers, so these are their bytes."""

        def answer(places: list[int]) -> list[Tensor]:
            prompts = (dataset.prompt(shown[place], image_of=shown[place]) for place in places)
            texts = generate_answers(self.model, prompts, _ANSWERS_AT_ONCE)
            return [torch.tensor(list(json.dumps(text).encode())) for text in texts]

        cache = fill_cache(
            f"answers {self._key(dataset)} {asdict(self.model.prompting)}",
            ids,
            answer,
            self.logger.accelerator,
            self.logger,
            f"{split} prompts",
            results="starting model's answers",
        )
        texts = (json.loads(cache[each].astype(np.uint8).tobytes()) for each in ids.tolist())
        return dict(zip(shown, texts, strict=True))

    @cached_property
    def _description(self) -> list[object]:
        model = self.model
        config = model.network.config.to_dict() | {"_name_or_path": None}
        scaling = [layer.scaling for layer in model.modules() if hasattr(layer, "lora_A")]
        vocabulary = sorted(model.format.tokenizer.get_vocab().items())
        inputs = [vocabulary, describe_processor(model.processor), model.cache_key()]
        return [self.weights, scaling, config, *inputs, model.speedups]

    def _key(self, dataset: PreferenceDataset) -> str:
        """All that decides the numbers beside an example. `fill_cache` adds the device and the precision."""
        encoder = dataset.encoder
        asking = {name: value for name, value in asdict(encoder.prompting).items() if name not in _OF_GENERATION}
        parts = [*self._description, asking, encoder.max_length, dataset.cache is None]
        return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def _of_like_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Places in `lengths`, in batches that are within the limit once they are padded."""
    batch: list[int] = []
    for place in np.argsort(lengths, kind="stable").tolist():
        if batch and (len(batch) + 1) * lengths[place] > _TOKENS_AT_ONCE:
            yield batch
            batch = []
        batch.append(place)
    yield batch
