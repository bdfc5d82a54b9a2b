"""How well each image matches its text, and how wrong pairs score. Only one block's vectors are held at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.columns import class_caption
from samestep.tasks.common.dual_encoder.encoder import Encoder
from samestep.tasks.contrastive.classes import Classes
from samestep.tasks.contrastive.inference import ImageEmbedder, TextEmbedder
from samestep.utils.progress import Progress

Rows = NDArray[np.intp]
_ROWS_IN_A_BLOCK = 4096
_ROWS_OF_AN_IMAGE = 16  # in one block, so that an image with thousands of rows does not fill it
_REFERENCES = 512  # images, and texts, that a cosine is measured against
_WRONG_PAIRS, _MOST_OF_A_ROW = 30_000, 30
_MOST_CLASSES, _SCORES_AT_ONCE = 20_000, 1 << 22
_IMAGES_A_CAPTION = 4  # from which on repeated captions are judged as classes
_LEAST_MEMBERS = 5  # for a class's images to say what it looks like


@dataclass
class PairScores:
    own: NDArray[np.float32]  # for each example. NaN where nothing can be said
    rivals: Rows  # for each example: one of the class that fits it best besides its own, or -1
    are_margins: bool = False  # between a row's class and the best other one
    _wrong: list[NDArray[np.float32]] = field(default_factory=list)

    @classmethod
    def unknown(cls, count: int) -> "PairScores":
        return cls(np.full(count, np.nan, np.float32), np.full(count, -1))

    def placed(self, rows: Rows, count: int) -> "PairScores":
        """As the scores of those `rows` among so many examples."""
        whole = PairScores.unknown(count)
        whole.own[rows], whole.rivals[rows] = self.own, np.where(self.rivals < 0, -1, rows[self.rivals])
        return replace(self, own=whole.own, rivals=whole.rivals)

    @property
    def known(self) -> NDArray[np.float32]:
        return self.own[~np.isnan(self.own)]

    @property
    def wrong(self) -> NDArray[np.float32]:
        """[2, pairs]: the scores of some images with a wrong text, and with their own."""
        return np.concatenate([np.empty((2, 0), np.float32), *self._wrong], 1)

    def draws_wanted(self) -> int:
        """Wrong texts for each row of the next block."""
        is_full = sum(each.shape[1] for each in self._wrong) >= _WRONG_PAIRS
        return 0 if is_full else min(_MOST_OF_A_ROW, -(-_WRONG_PAIRS // len(self.own)))

    def add_wrong(self, wrong: Tensor, own: Tensor) -> None:
        self._wrong.append(torch.stack([wrong, own])[:, wrong.isfinite() & own.isfinite()].cpu().numpy())


class _Block(NamedTuple):
    rows: Rows
    images: Tensor  # [distinct images, width]
    image_of: Tensor  # [rows]


def score_pairs(model: Encoder, examples: Examples, classes: Classes, workers: int | None = None) -> PairScores:
    """`classes` makes the captions of class names. The model must be able to read all texts."""
    images, texts = len(np.unique(examples.image_ids)), len(np.unique(examples.text_ids))
    if min(images, texts) < 2:
        return PairScores.unknown(len(examples))
    are_labels = examples.kinds == {"label"}
    is_repeated = texts <= _MOST_CLASSES and images >= texts * (2 if are_labels else _IMAGES_A_CAPTION)
    embedding = _Embedding(model, examples, classes, workers)
    return _score_classes(embedding, are_labels) if is_repeated else _score_captions(embedding)


class _Embedding:
    """An image's id is a hash of its content, so in that order each block is a random sample of the data."""

    def __init__(self, model: Encoder, examples: Examples, classes: Classes, workers: int | None) -> None:
        self.examples, self.classes, self.is_label = examples, classes, examples.is_of_kind("label")
        self.of_images, self.of_texts = ImageEmbedder(model, workers), TextEmbedder(model)
        order = np.argsort(examples.image_ids, kind="stable")
        ids = examples.image_ids[order]
        turns = (np.arange(len(ids)) - ids.searchsorted(ids)) // _ROWS_OF_AN_IMAGE
        in_turns = order[np.argsort(turns, kind="stable")]
        self.row_blocks = np.array_split(in_turns, -(-len(ids) // _ROWS_IN_A_BLOCK))

    def count(self, ids: NDArray[np.int64]) -> int:
        """How many inputs with these ids the blocks have."""
        return sum(len(np.unique(ids[rows])) for rows in self.row_blocks)

    def blocks(self, progress: Progress) -> Iterator[_Block]:
        for rows in self.row_blocks:
            ids, first, image_of = np.unique(self.examples.image_ids[rows], return_index=True, return_inverse=True)
            images = self.of_images([self.examples[row].image for row in rows[first].tolist()], ids.tolist(), progress)
            yield _Block(rows, images, torch.from_numpy(image_of).to(images.device))

    def captions(self, rows: Rows) -> list[str]:
        texts = zip(self.examples.select(rows).texts(), self.is_label[rows].tolist(), strict=True)
        return [class_caption(text, self.classes.template) if is_label else text for text, is_label in texts]


def _score_captions(embedding: _Embedding) -> PairScores:
    """By how many standard deviations a pair's cosine is above those of its image and its text with others.

    Cosines alone will not do: each model has its own range of them, and some texts and images are near everything.
    """
    examples, random = embedding.examples, np.random.default_rng(0)
    found, references = PairScores.unknown(len(examples)), None
    total = embedding.count(examples.image_ids) + embedding.count(examples.text_ids)
    with Progress("Embedding", total, "images and texts") as progress:
        for rows, images, image_of in embedding.blocks(progress):
            _, first, which = np.unique(examples.text_ids[rows], return_index=True, return_inverse=True)
            texts = embedding.of_texts(embedding.captions(rows[first]), progress)
            text_of = torch.from_numpy(which).to(texts.device)
            references = references or (images[:_REFERENCES], texts[:_REFERENCES])
            block = _Cosines(images, texts, _usual(images, references[1]), _usual(texts, references[0]))
            own = block.scores(image_of, text_of)
            found.own[rows] = own.cpu().numpy()
            for _ in range(found.draws_wanted()):
                others = text_of[torch.from_numpy(random.permutation(len(rows)))]
                is_new = ~torch.isin(image_of * len(texts) + others, image_of * len(texts) + text_of)
                found.add_wrong(block.scores(image_of, others)[is_new], own[is_new])
    return found


def _usual(vectors: Tensor, references: Tensor) -> Tensor:
    """[vectors, 2]: the mean and the standard deviation of each one's cosines with the references."""
    cosines = vectors @ references.T
    return torch.stack([cosines.mean(1), cosines.std(1, correction=0).clamp(min=1e-6)], 1)


class _Cosines(NamedTuple):
    images: Tensor
    texts: Tensor
    usual_of_images: Tensor
    usual_of_texts: Tensor

    def scores(self, images: Tensor, texts: Tensor) -> Tensor:
        """Of the pairs with these places."""
        cosines = (self.images[images] * self.texts[texts]).sum(1)
        usual = torch.stack([self.usual_of_images[images], self.usual_of_texts[texts]])
        return ((cosines - usual[..., 0]) / usual[..., 1]).mean(0)


def _score_classes(embedding: _Embedding, are_labels: bool) -> PairScores:
    """By how much an image fits its own class better than the best other one.

    Both a class's name and its other images count, so that names which the model does not know do no harm.
    """
    examples, random = embedding.examples, np.random.default_rng(0)
    _, first, class_of = np.unique(examples.text_ids, return_index=True, return_inverse=True)
    names = tuple(examples.select(first).texts())
    if are_labels:
        texts = replace(embedding.classes, names=names).vectors(embedding.of_texts)
    else:
        texts = embedding.of_texts(embedding.captions(first))
    labels, total = torch.from_numpy(class_of).to(texts.device), embedding.count(examples.image_ids)
    evidence = _ClassEvidence(texts, labels.bincount())
    with Progress("Embedding", total, "images") as progress:
        for rows, images, image_of in embedding.blocks(progress):
            evidence.sums.index_add_(0, labels[rows], images[image_of])

    found = PairScores.unknown(len(examples))
    found.are_margins = True
    with Progress("Scoring", total, "images") as progress:  # from the cache
        for block in embedding.blocks(progress):
            has_label = torch.zeros(len(block.images), len(names), dtype=torch.bool, device=texts.device)
            has_label[block.image_of, labels[block.rows]] = True
            for some in np.array_split(np.arange(len(block.rows)), 1 + len(block.rows) * len(names) // _SCORES_AT_ONCE):
                rows, image_of = block.rows[some], block.image_of[some]
                fits = evidence.fits(block.images[image_of], labels[rows])  # [rows, classes]
                own = fits.gather(1, labels[rows, None])[:, 0]
                others = fits.masked_fill(has_label[image_of], -torch.inf)  # an image's other labels are no rivals
                best, second = others.topk(2, 1).values.T
                margins = (own - best).nan_to_num(torch.nan, torch.nan)
                found.own[rows], found.rivals[rows] = margins.cpu().numpy(), first[others.argmax(1).cpu().numpy()]
                for _ in range(found.draws_wanted()):
                    drawn = torch.from_numpy(random.integers(len(names), size=(len(rows), 1))).to(fits.device)
                    wrong = others.gather(1, drawn)[:, 0]
                    found.add_wrong(wrong - torch.maximum(own, torch.where(wrong == best, second, best)), margins)
    return found


class _ClassEvidence:
    def __init__(self, texts: Tensor, sizes: Tensor) -> None:
        self._texts, self._sizes, self.sums = texts, sizes, torch.zeros_like(texts)  # of each class's images
        self._weights: list[float] = []

    def fits(self, images: Tensor, labels: Tensor) -> Tensor:
        """[images, classes], once `sums` has all images."""
        is_own, is_large = functional.one_hot(labels, len(self._texts)) > 0, self._sizes >= _LEAST_MEMBERS
        by_images = _nearness(images @ self.sums.T, self.sums, self._sizes)
        rest = self.sums[labels] - images  # an image does not vouch for itself
        by_images[is_own] = _nearness((images * rest).sum(1), rest, self._sizes[labels] - 1)
        by_images -= by_images[:, is_large].mean(1, keepdim=True).nan_to_num()
        by_images *= is_large[labels, None] & is_large
        both = [each - each.mean(1, keepdim=True) for each in (images @ self._texts.T, by_images)]
        self._weights = self._weights or [_weight(each[is_own], each[~is_own]) for each in both]
        return self._weights[0] * both[0] + self._weights[1] * both[1]


def _nearness(products: Tensor, sums: Tensor, sizes: Tensor) -> Tensor:
    """To the mean of a class, from an image's `products` with its sum. It ranks classes as the distance does.

    The mean's squared length leaves out each member's product with itself, which would handicap a small class.
    """
    count = sizes.clamp(min=2)
    return products / count - (sums.square().sum(1) - count) / (2 * count * (count - 1))


def _weight(right: Tensor, wrong: Tensor) -> float:
    """Fisher's discriminant: what tells the labelled class from the others better counts for more."""
    return max(0.0, float(right.mean() - wrong.mean())) / float(right.var() + wrong.var() + 1e-9)
