"""Validation and test images that training sees too."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.streams import Stream
from samestep.readers.images.checks import content_id
from samestep.readers.split_names import SPLIT_WORDS
from samestep.utils.errors import BadExample

_STREAM_SAMPLE = 2000


def overlaps(train: Examples | Stream, others: Mapping[str, Examples | None]) -> list[str]:
    """A warning for each split that shares files' bytes with `train`, of which a stream shows only a sample."""
    if not any(others.values()):
        return []
    seen, least = (train.image_ids, "") if isinstance(train, Examples) else (_sampled_ids(train), "At least ")
    warnings = []
    for name, examples in others.items():
        if examples and (shared := np.isin(examples.image_ids, seen)).any():
            count, total = (len(np.unique(ids)) for ids in (examples.image_ids[shared], examples.image_ids))
            warnings.append(
                f"{least}{count:,} of {total:,} {SPLIT_WORDS[name]} images also occur in the training data, so the "
                f"scores will flatter the model. The first is {examples[int(shared.argmax())].image.name}."
            )
    return warnings


def _sampled_ids(stream: Stream) -> NDArray[np.int64]:
    ids = []
    for example in stream.sample(_STREAM_SAMPLE):
        with suppress(BadExample):
            ids.append(content_id(example.image.read_bytes()))
    return np.array(ids, np.int64)
