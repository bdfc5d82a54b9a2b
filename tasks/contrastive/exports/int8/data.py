"""--check_data, as a few inputs to calibrate on and others to score, which share no image or caption with them."""

import heapq
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from samestep.readers.image_text.listing import Entry, Listing, list_rows
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.images.files import ImageRef
from samestep.tasks.contrastive.comparison.data import ScoredData, read_scored_data
from samestep.tasks.contrastive.inference import Modality, usable_entries
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.errors import UserError
from samestep.utils.text.terminal import say

T = TypeVar("T")
_CALIBRATED, _LEAST_CALIBRATED = 32, 2  # inputs of each tower
_LEAST_INPUTS = 8
_LEAST_HELD_OUT = 200  # images. Of fewer, a point is so few that the training data is scored too
_CAPTIONS_OF_AN_IMAGE = 5  # on average, at most


@dataclass
class CheckData:
    images: list[ImageRef]  # to calibrate on
    texts: list[str]
    scored: dict[Any, Any]  # images by their content ids or, where there are none, texts by themselves
    pairs: ScoredData | None = None  # those images with their captions or classes

    @property
    def description(self) -> str:
        pairs = f", in {len(self.pairs.examples):,} pairs" if self.pairs else ""
        return f"{len(self.scored):,} other {'images' if self.images else 'texts'}{pairs}"


def read_check_data(
    sources: Sequence[str], options: SourceOptions, most: int, name: str, model: ContrastiveModel
) -> CheckData:
    """`most` inputs are scored, drawn from all. `name` is the model's, whose held-out examples are preferred."""
    try:
        listings = list_rows(sources, options, images_suffice=False)
    except UserError:  # they have no texts
        listings = list_rows(sources, options, images_suffice=True)
    if all(each.image_column and each.has_texts for each in listings):
        data = read_scored_data(sources, options, None, [name])
        if data.split == "held_out" and len(np.unique(data.examples.image_ids)) < _LEAST_HELD_OUT:
            data = read_scored_data(sources, options, "all", [name])
        say(f"--check_data is {data.description}.", file=sys.stderr)
        return _of_pairs(data, most)
    modality: Modality = "images" if all(each.image_column for each in listings) else "texts"
    inputs = _sample(listings, modality, _CALIBRATED + most, model)
    calibrated, scored = _divided(list(inputs), most, modality)
    chosen = [inputs[key] for key in calibrated]
    images, texts = (chosen, []) if modality == "images" else ([], chosen)
    return CheckData(images, texts, {key: inputs[key] for key in scored})


def _of_pairs(data: ScoredData, most: int) -> CheckData:
    examples, random = data.examples, np.random.default_rng(0)
    _, first = np.unique(examples.image_ids, return_index=True)
    calibrated, scored = _divided(random.permutation(first).tolist(), most, "images")
    images, texts = [examples[row].image for row in calibrated], [examples[row].text for row in calibrated]
    is_scored = np.isin(examples.image_ids, examples.image_ids[scored])
    is_new = is_scored & ~np.isin(examples.text_ids, examples.text_ids[calibrated])
    # Class names, and captions that most images share, are too few to calibrate on, and are needed for the score.
    if examples.kinds == {"label"} or 2 * is_new.sum() < is_scored.sum():
        texts = []
    else:
        is_scored = is_new
    rows = np.sort(random.permutation(np.flatnonzero(is_scored))[: _CAPTIONS_OF_AN_IMAGE * most])
    kept = examples.select(rows)
    by_id = dict(zip(kept.image_ids.tolist(), (each.image for each in kept), strict=True))
    return CheckData(images, texts, by_id, replace(data, examples=kept))


def _divided(inputs: list[T], most: int, what: str) -> tuple[list[T], list[T]]:
    if len(inputs) < _LEAST_INPUTS:
        raise UserError(
            f"--check_data has {len(inputs)} distinct usable {what}, too few to calibrate on some and score on others. "
            "Name a few hundred that are like those that the model will see."
        )
    count = max(_LEAST_CALIBRATED, min(_CALIBRATED, len(inputs) // 4))
    return inputs[:count], inputs[count : count + most]


def _sample(listings: list[Listing], modality: Modality, count: int, model: ContrastiveModel) -> dict[Any, Any]:
    """In a random order. Only the rows that are drawn are checked, so a million images cost little more than those."""
    random, found = np.random.default_rng(0), dict[Any, Any]()
    entries = (each for listing in listings for each in listing.entries() if isinstance(each, Entry))
    drawn = heapq.nsmallest(2 * count, entries, key=lambda _: random.random())
    for some in usable_entries([replace(listings[0], entries=drawn.__iter__)], [modality], model.tokenizer, count):
        for _, entry, image_id in some:
            found |= {image_id: entry.image} if modality == "images" else {entry.texts[0]: entry.texts[0]}
        if len(found) >= count:
            break
    return found
