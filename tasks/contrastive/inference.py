"""A trained model at work on a user's own images and texts."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from samestep.readers.image_text.listing import Entry, Listing
from samestep.readers.images.checks import check_images
from samestep.readers.images.files import ImageRef
from samestep.readers.io.cache import cached, chunks
from samestep.tasks.common.inference import batches, readable_images
from samestep.tasks.common.pretrained import model_digest
from samestep.tasks.common.towers.embedding_cache import arithmetic
from samestep.tasks.common.towers.unknown_text import refuse_unreadable, unreadable, why_unreadable
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.errors import BadExample
from samestep.utils.terminal import say

Modality = Literal["images", "texts"]
_IMAGES_IN_A_CHUNK = 256
_ROWS_AT_ONCE = 4096  # a row may hold its image


def embed_files(
    model: ContrastiveModel, paths: Sequence[Path], workers: int | None = None
) -> tuple[list[Path], Tensor]:
    """The files that can be read, and their unit vectors. They are cached, so asking again is quick."""
    usable, ids = readable_images(paths)
    return usable, ImageEmbedder(model, workers)([ImageRef.of(path) for path in usable], ids)


class ImageEmbedder:
    """Through the cache, by the images' content ids."""

    def __init__(self, model: ContrastiveModel, workers: int | None = None, batch_size: int = 32) -> None:
        self.model, self.workers, self.batch_size = model, workers, batch_size
        self.device = model.logit_scale.device
        self.key = model.image_tower.cache_key(), model_digest(model.image_head), arithmetic(self.device), batch_size

    def __call__(self, images: Sequence[ImageRef], ids: Sequence[int]) -> Tensor:
        def embed(chunk: np.ndarray, folder: Path) -> None:
            vectors = self.model.encode_images([images[index] for index in chunk], self.batch_size, self.workers)
            np.save(folder / "vectors.npy", vectors.cpu().numpy())

        _, first, which = np.unique(ids, return_index=True, return_inverse=True)
        distinct, parts = np.sort(first), []
        for chunk in (distinct[each] for each in chunks(np.array(ids)[distinct], _IMAGES_IN_A_CHUNK)):
            folder = cached("embeddings", (self.key, [ids[index] for index in chunk]), partial(embed, chunk))
            parts.append(np.load(folder / "vectors.npy"))
        return torch.from_numpy(np.concatenate(parts)[distinct.searchsorted(first[which])]).to(self.device)


def embed_texts(model: ContrastiveModel, texts: Sequence[str], batch_size: int = 256) -> Tensor:
    """Each distinct text is embedded once, among others of its length."""
    distinct = sorted(dict.fromkeys(texts), key=len)
    places = {text: place for place, text in enumerate(distinct)}
    return model.encode_texts(distinct, batch_size)[[places[text] for text in texts]]


def usable_entries(
    listings: Iterable[Listing], needs: Sequence[Modality], tokenizer: Any
) -> Iterator[list[tuple[int, Entry, int | None]]]:
    """Some at a time: each entry's number among all, the entry, and its image's id. The others cost a warning."""
    entries = tqdm((each for listing in listings for each in listing.entries()), unit=" rows", delay=2, disable=None)
    for some in batches(enumerate(entries), _ROWS_AT_ONCE):
        pictured = {number: each.image for number, each in some if isinstance(each, Entry) and each.image}
        facts = dict(zip(pictured, check_images(pictured.values()), strict=True)) if "images" in needs else {}
        texts = [text for _, each in some if isinstance(each, Entry) and "texts" in needs for text in each.texts]
        refuse_unreadable(tokenizer, texts, most=0.5)
        unknown, usable = set(unreadable(tokenizer, texts)), []
        for number, entry in some:
            image = facts.get(number)
            if isinstance(entry, BadExample):
                fault = entry
            elif isinstance(image, BadExample):
                fault = BadExample(entry.file, f"{image.file} {image.reason}", entry.row) if entry.row else image
            elif "images" in needs and image is None:
                fault = BadExample(entry.file, "it names no image file", entry.row)
            elif "texts" in needs and not entry.texts:
                fault = BadExample(entry.file, "it has no text", entry.row)
            elif lost := [text for text in entry.texts if text in unknown]:
                fault = BadExample(entry.file, why_unreadable(lost[0]), entry.row)
            else:
                usable.append((number, entry, image.id if image else None))
                continue
            say(f"warning: left out {fault}", file=sys.stderr)
        if usable:
            yield usable
