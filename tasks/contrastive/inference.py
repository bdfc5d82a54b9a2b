"""A trained model at work on a user's own images and texts."""

import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import torch
import xxhash
from accelerate import Accelerator
from torch import Tensor

from samestep.engine.toolkit import all_gather_objects, on_all_ranks
from samestep.readers.image_text.listing import Entry, Listing
from samestep.readers.images.checks import ImageFacts, check_images
from samestep.readers.images.files import ImageRef, content_id
from samestep.readers.io.cache import cached, chunks, is_cached
from samestep.tasks.common.dual_encoder.encoder import Encoder, pixels_ahead
from samestep.tasks.common.inference import batches, readable_images
from samestep.tasks.common.remembering import Remembered
from samestep.tasks.common.towers.embedding_cache import arithmetic
from samestep.tasks.common.towers.unknown_text import refuse_unreadable, unreadable, why_unreadable
from samestep.utils.cores import choose_workers
from samestep.utils.errors import BadExample
from samestep.utils.progress import Progress
from samestep.utils.text.terminal import say

Modality = Literal["images", "texts"]
Facts = ImageFacts | BadExample
Input = TypeVar("Input")
ROWS_AT_ONCE = 4096  # a row may hold its image
_KIND = "embeddings"
_REMEMBERED_IMAGES = 200_000


def embed_files(model: Encoder, paths: Sequence[Path], workers: int | None = None) -> tuple[list[Path], Tensor]:
    """The files that can be read, and their unit vectors. They are cached, so asking again is quick."""
    usable, ids = readable_images(paths)
    return usable, ImageEmbedder(model, workers)([ImageRef.of(path) for path in usable], ids)


class _Embedder(Generic[Input]):
    """Embeds each distinct input once, in chunks that enter the cache as they are done. So an interruption costs one.

    A vector's rounding depends on its batch, so a chunk is reused in full or not at all.
    """

    unit: Modality

    def __init__(self, model: Encoder, model_key: str, batch_size: int, accelerator: Accelerator | None) -> None:
        self.model, self.batch_size, self.accelerator = model, batch_size, accelerator
        self.key = xxhash.xxh3_128_hexdigest(ascii((model_key, arithmetic(model.device), batch_size)).encode())
        # Few enough to lose little, and so many that few batches are short. An accelerator is far faster.
        self._chunk_size = batch_size * (2 if model.device.type == "cpu" else 8)

    def _embedded(self, groups: list[list[Input]]) -> Generator[Tensor]:
        """The vectors of each batch of each group. No batch spans two groups."""
        raise NotImplementedError

    def _vectors(self, inputs: Sequence[Input], ids: Sequence[int], progress: Progress | None) -> Tensor:
        if not inputs:
            return torch.empty(0, self.model.width, device=self.model.device)
        _, first, which = np.unique(ids, return_index=True, return_inverse=True)
        distinct = np.sort(first)
        groups = [distinct[each].tolist() for each in chunks(np.array(ids)[distinct], self._chunk_size)]
        jobs = [((self.key, [ids[at] for at in group]), [inputs[at] for at in group]) for group in groups]
        with nullcontext(progress) if progress else Progress("Embedding", len(distinct), self.unit) as shown:
            parts = self._shared(jobs, shown) if self.accelerator else self._through_cache(jobs, shown)
        return torch.from_numpy(np.concatenate(parts)[distinct.searchsorted(first[which])]).to(self.model.device)

    def _shared(self, jobs: Sequence[tuple[object, list[Input]]], progress: Progress) -> list[np.ndarray]:
        """Each process takes some chunks, and all get all vectors. They need no common disk."""
        accelerator = self.accelerator
        assert accelerator is not None
        kept = np.array(all_gather_objects(accelerator, [is_cached(_KIND, key) for key, _ in jobs]))  # [process, job]
        owners, loads = kept.argmax(0), np.zeros(accelerator.num_processes)
        for number in sorted(np.flatnonzero(~kept.any(0)).tolist(), key=lambda number: -len(jobs[number][1])):
            owners[number] = loads.argmin()
            loads[owners[number]] += len(jobs[number][1])
        is_own, parts = owners == accelerator.process_index, dict[int, np.ndarray]()
        own = np.flatnonzero(is_own).tolist()
        progress.skip(sum(len(jobs[number][1]) for number in np.flatnonzero(kept.any(0) & ~is_own).tolist()))

        def work() -> None:
            parts.update(zip(own, self._through_cache([jobs[number] for number in own], progress), strict=True))

        on_all_ranks(accelerator, work, f"embed the {self.unit}")
        progress.advance(int(loads.sum() - loads[accelerator.process_index]))
        for theirs in all_gather_objects(accelerator, parts):
            parts |= theirs
        return [parts[number] for number in range(len(jobs))]

    def _through_cache(self, jobs: Sequence[tuple[object, list[Input]]], progress: Progress) -> list[np.ndarray]:
        def write(vectors: np.ndarray | None, group: list[Input], folder: Path) -> None:
            if vectors is None:  # its entry turned out to be damaged
                vectors = torch.cat(list(self._embedded([group]))).cpu().numpy()
            np.save(folder / "vectors.npy", vectors)

        def compute(count: int) -> np.ndarray:
            done = []
            for vectors in islice(stream, -(-count // self.batch_size)):
                done.append(vectors)
                progress.advance(len(vectors))
            return torch.cat(done).cpu().numpy()

        are_kept, parts = [is_cached(_KIND, key) for key, _ in jobs], []
        progress.skip(sum(len(group) for (_, group), is_kept in zip(jobs, are_kept, strict=True) if is_kept))
        # One stream for all chunks, so that decoding runs ahead across their ends too.
        missing = [group for (_, group), is_kept in zip(jobs, are_kept, strict=True) if not is_kept]
        with closing(self._embedded(missing)) as stream:
            for (key, group), is_kept in zip(jobs, are_kept, strict=True):
                vectors = None if is_kept else compute(len(group))
                parts.append(np.load(cached(_KIND, key, partial(write, vectors, group)) / "vectors.npy"))
        return parts


class ImageEmbedder(_Embedder[ImageRef]):
    """With an `accelerator`, all processes make the same calls, and share the work."""

    unit = "images"

    def __init__(
        self, model: Encoder, workers: int | None = None, batch_size: int = 32, accelerator: Accelerator | None = None
    ) -> None:
        super().__init__(model, model.image_key(), batch_size, accelerator)
        self.threads = max(1, choose_workers(None, model.device.type)) if workers is None else workers

    def __call__(self, images: Sequence[ImageRef], ids: Sequence[int], progress: Progress | None = None) -> Tensor:
        """[images, width]. `ids` are their content ids. A `progress` that spans several calls counts distinct ones."""
        return self._vectors(images, ids, progress)

    def _embedded(self, groups: list[list[ImageRef]]) -> Generator[Tensor]:
        pixels = pixels_ahead(self.model, chain.from_iterable(groups), self.threads, 2 * self.batch_size)
        with closing(pixels):
            for group in groups:
                for batch in batches(islice(pixels, len(group)), self.batch_size):
                    yield self.model.encode_pixels(np.stack(batch))


class TextEmbedder(_Embedder[str]):
    """As `ImageEmbedder`. Each text is embedded among others of its length."""

    unit = "texts"

    def __init__(
        self, model: Encoder, batch_size: int = 256, accelerator: Accelerator | None = None, allow_unknown: bool = False
    ) -> None:
        super().__init__(model, f"{model.text_key()} {allow_unknown}", batch_size, accelerator)
        self._encode = partial(model.encode_texts, allow_unknown=True) if allow_unknown else model.encode_texts
        self._chunk_size *= 4

    def __call__(self, texts: Sequence[str], progress: Progress | None = None) -> Tensor:
        order = sorted(range(len(texts)), key=lambda at: len(texts[at]))
        by_length = [texts[at] for at in order]
        return self._vectors(by_length, list(map(text_id, by_length)), progress)[torch.tensor(order).argsort()]

    def _embedded(self, groups: list[list[str]]) -> Generator[Tensor]:
        for group in groups:
            for batch in batches(group, self.batch_size):
                yield self._encode(batch, self.batch_size)


def text_id(text: str) -> int:
    return content_id(text.encode(errors="surrogatepass"))


def embed_texts(model: Encoder, texts: Sequence[str], batch_size: int = 256) -> Tensor:
    """Without the cache. Each distinct text is embedded once, among others of its length."""
    distinct = sorted(dict.fromkeys(texts), key=len)
    places = {text: place for place, text in enumerate(distinct)}
    return model.encode_texts(distinct, batch_size)[[places[text] for text in texts]]


def usable_entries(
    listings: Iterable[Listing], needs: Sequence[Modality], tokenizer: Any, at_once: int = ROWS_AT_ONCE
) -> Iterator[list[tuple[int, Entry, int | None]]]:
    """Some at a time: each entry's number among all, the entry, and its image's id. The others cost a warning."""
    entries = (each for listing in listings for each in listing.entries())
    checked = Remembered[Facts](_REMEMBERED_IMAGES, lambda _: 1)
    for some in batches(enumerate(entries), at_once):
        pictured = [each.image for _, each in some if isinstance(each, Entry) and each.image]
        facts = _facts_of(pictured, checked) if "images" in needs else {}
        texts = [text for _, each in some if isinstance(each, Entry) and "texts" in needs for text in each.texts]
        refuse_unreadable(tokenizer, texts, most=0.5)
        unknown, usable = set(unreadable(tokenizer, texts)), []
        for number, entry in some:
            image = facts.get(entry.image) if isinstance(entry, Entry) and entry.image else None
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


def _facts_of(images: Sequence[ImageRef], checked: Remembered[Facts]) -> dict[ImageRef, Facts]:
    """A file is decoded once, however many rows name it. An image that a row holds is too large to remember."""
    files = [each for each in dict.fromkeys(images) if each.data is None]
    held = [each for each in dict.fromkeys(images) if each.data is not None]
    facts = [*checked.get_all(files, lambda new: list(check_images(new))), *check_images(held)]
    return dict(zip([*files, *held], facts, strict=True))
