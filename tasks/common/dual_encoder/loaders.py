"""From the readers' splits to what the engine loads, with frozen towers' work done once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from accelerate import Accelerator

from samestep.engine import make_loader
from samestep.readers.images.checks import content_id
from samestep.readers.splits.names import split_word
from samestep.tasks.common.dual_encoder.caching import Caching
from samestep.tasks.common.dual_encoder.data import Collate, Pair, Pairs
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.inference import batches
from samestep.utils.logger import Logger

_SAMPLE = 20_000


class StreamedPairs:
    def __init__(self, pairs: Pairs) -> None:
        self.pairs, self.stream = pairs, pairs.examples
        self.records, self.count, self.fingerprint = self.stream.records, self.stream.count, self.stream.fingerprint
        self.fetch_ahead = self.stream.fetch_ahead

    def __getitem__(self, record: Any) -> Pair:
        example = self.stream[record]
        image_id, text_id = content_id(example.image.read_bytes()), content_id(example.text.encode())
        with example.traced():
            return Pair(self.pairs.pixels(example.image)[None], example.text, image_id, text_id, self.pairs.varies)


def sample_texts(examples: Any) -> Iterator[str]:
    """The texts that a vocabulary is made from, and lengths are judged by. Nothing is read until they are wanted."""
    if hasattr(examples, "records"):
        yield from (example.text for example in examples.sample(_SAMPLE // 10))
    elif examples is not None:
        yield from examples.select(np.arange(0, len(examples), -(-len(examples) // _SAMPLE))).texts()


def pair_loader(
    pairs: Pairs, name: str, model: DualEncoder, accelerator: Accelerator, logger: Logger, workers: int | None = None
) -> Any:
    """Measure the texts, warn of those that are cut, and fill the caches of frozen towers. `name` is its key."""
    tokenizing = model.text_tower.tokenizing
    dataset: Pairs | StreamedPairs = pairs
    collate = Collate(tokenizing, keys_by_id=model.image_tower.frozen_blocks is not None and not pairs.varies)
    if hasattr(pairs.examples, "records"):
        texts = list(sample_texts(pairs.examples))
        cut, total, dataset = tokenizing.count_cut(texts), len(texts), StreamedPairs(pairs)
    else:
        cut, total = _measure_texts(pairs, model), len(pairs)
        caching = Caching(pairs, name, model, accelerator, logger, workers)
        collate.image_depth, collate.text_depth = caching.of_images(), caching.of_texts()
    if cut:
        captions = f"{cut:,} of {total:,} {split_word(name)} captions"
        logger.warn(f"{captions} are cut to the limit of {tokenizing.max_length} tokens.")
    return make_loader(dataset, collate)


def _measure_texts(pairs: Pairs, model: DualEncoder) -> int:
    """Note lengths in characters, which order a batch nearly as tokens would, and count the texts that are cut."""
    tokenizing = model.text_tower.tokenizing
    pairs.lengths = np.fromiter(map(len, pairs.examples.texts()), np.int32, len(pairs))
    # A token is at least a byte long, so most texts need no tokenizing to know that they fit.
    long = (text for text in pairs.examples.texts() if len(text.encode()) + 3 > tokenizing.max_length)
    return sum(map(tokenizing.count_cut, batches(long, 1000)))
