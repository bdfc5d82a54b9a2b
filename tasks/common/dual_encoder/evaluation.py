"""Recall@k in both directions, in bounded memory, and a picture of some queries."""

from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ImageOps
from scipy.sparse import csr_array
from torch import Tensor

from samestep.engine import Evaluation
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.speedups import use_speedups
from samestep.utils.sheets import contact_sheet
from samestep.utils.uncertainty import MOST_PARTS, SHARE, Uncertainty

CUTOFFS = (1, 5, 10)
RECALLS = (*(f"{way}_r{k}" for way in ("text_to_image", "image_to_text") for k in CUTOFFS), "mean_recall")
_BLOCK = 1 << 24  # scores held at once


class RightAnswers:
    """Each pair joins a query and a candidate to a group. A query is right for all candidates of its groups."""

    def __init__(self, queries: int, query_of: np.ndarray, candidate_of: np.ndarray, groups: np.ndarray) -> None:
        group_of, joined = np.unique(groups, return_inverse=True)[1], np.ones(len(groups), bool)
        self.to_groups = csr_array((joined, (query_of, group_of)), shape=(queries, group_of.max() + 1))
        self.from_groups = csr_array((joined, (group_of, candidate_of)))

    def of(self, queries: slice, device: torch.device) -> Tensor:
        """[2, n]: the row among those queries, and the candidate."""
        return torch.from_numpy(np.stack((self.to_groups[queries] @ self.from_groups).nonzero())).long().to(device)


def first_hits(queries: Tensor, candidates: Tensor, pairs: Tensor, groups: Tensor | None = None) -> Tensor:
    """For each query, how many wrong candidates come before its best right one. `pairs` is [2, n]: query, candidate.

    With `groups`, [n], a pair's query is also right for the candidates of all pairs in its group.
    A tie counts against the query, or a model that maps everything to one point would be perfect.
    """
    return ranked(queries, candidates, pairs, groups).ahead


class Ranked(NamedTuple):
    """For each query."""

    ahead: Tensor  # wrong candidates before its best right one
    nearest_wrong: Tensor  # a candidate, or -1
    chances: Tensor  # [queries, the greatest cutoff]: that a random order has a right one among its first so many


def ranked(queries: Tensor, candidates: Tensor, pairs: Tensor, groups: Tensor | None = None) -> Ranked:
    query_of, candidate_of = pairs.cpu().numpy()
    group_of = np.arange(len(query_of)) if groups is None else groups.cpu().numpy()
    right = RightAnswers(len(queries), query_of, candidate_of, group_of)
    ranks, wrong, right_counts = [], [], []
    size = max(1, _BLOCK // len(candidates))
    for start in range(0, len(queries), size):
        with torch.autocast(queries.device.type, enabled=False):
            scores = queries[start : start + size] @ candidates.T
        rows, columns = right.of(slice(start, start + size), scores.device)
        best = scores.new_full((len(scores),), -torch.inf).scatter_reduce(0, rows, scores[rows, columns], "amax")
        scores[rows, columns] = -torch.inf
        ahead, nearest = (scores >= best[:, None]).sum(1), scores.max(1)
        ranks.append(torch.where(best.isfinite(), ahead, max(len(candidates), *CUTOFFS)))
        wrong.append(torch.where(nearest.values.isfinite(), nearest.indices, -1))
        right_counts.append(torch.bincount(rows.cpu(), minlength=len(scores)))
    left = (len(candidates) - torch.arange(max(CUTOFFS), dtype=torch.float64)).clamp(min=1)
    misses = (1 - torch.cat(right_counts)[:, None] / left).clamp(min=0).cumprod(1)
    return Ranked(torch.cat(ranks), torch.cat(wrong), 1 - misses)


@dataclass
class Ranking:
    """For each row of the data: how many wrong answers come before a right one, for its text and for its image."""

    text_to_image: Tensor
    image_to_text: Tensor
    nearest_wrong: Tensor  # for its text: a row with that image, or -1
    nearest_wrong_text: Tensor  # for its image: a row with that text, or -1
    image_first: Tensor  # the first row of each distinct image
    chance: dict[str, float]  # of each recall

    @classmethod
    def of(
        cls, images: Tensor, texts: Tensor, image_ids: Tensor, text_ids: Tensor, group_ids: Tensor | None = None
    ) -> "Ranking":
        (image_first, image_of), (text_first, text_of) = distinct_rows(image_ids), distinct_rows(text_ids)
        images, texts = images[image_first], texts[text_first]
        for_texts = ranked(texts, images, torch.stack([text_of, image_of]), group_ids)
        for_images = ranked(images, texts, torch.stack([image_of, text_of]), group_ids)
        wrong_images = torch.where(for_texts.nearest_wrong < 0, -1, image_first[for_texts.nearest_wrong])
        wrong_texts = torch.where(for_images.nearest_wrong < 0, -1, text_first[for_images.nearest_wrong])
        chances = {"text_to_image": for_texts.chances[text_of.cpu()], "image_to_text": for_images.chances}
        chance = {f"{way}_r{k}": float(chances[way][:, k - 1].mean()) for way in chances for k in CUTOFFS}
        ranks = for_texts.ahead[text_of], for_images.ahead[image_of]
        return cls(*ranks, wrong_images[text_of], wrong_texts[image_of], image_first, _with_mean(chance))

    def recalls(self) -> dict[str, float]:
        return _with_mean({name: int(hits.sum()) / len(hits) for name, (hits, _) in self._hits().items()})

    def add_intervals(
        self, uncertainty: Uncertainty, groups: np.ndarray, suffix: str = "", names: Collection[str] = RECALLS
    ) -> None:
        """Over the queries, with `groups` for each row. The candidates are taken as given."""
        found = self._hits()
        for name in (name for name in found if name in names):
            hits, rows = found[name]
            uncertainty.add_mean(name + suffix, hits, groups=groups[rows], limits=SHARE, chance=self.chance[name])

        def mean_recall(kept: np.ndarray) -> dict[str, float]:
            return {f"mean_recall{suffix}": fmean(hits[kept[rows]].mean() for hits, rows in found.values())}

        uncertainty.add_statistics(mean_recall, groups, {f"mean_recall{suffix}": SHARE}, MOST_PARTS)
        uncertainty.chance[f"mean_recall{suffix}"] = self.chance["mean_recall"]

    def _hits(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each recall: whether each of its queries is a hit, and their rows."""
        texts, images, first = (
            each.cpu().numpy() for each in (self.text_to_image, self.image_to_text, self.image_first)
        )
        ranks = {"text_to_image": (texts, np.arange(len(texts))), "image_to_text": (images[first], first)}
        return {f"{way}_r{k}": (own < k, rows) for way, (own, rows) in ranks.items() for k in CUTOFFS}


def _with_mean(recalls: dict[str, float]) -> dict[str, float]:
    return recalls | {"mean_recall": sum(recalls.values()) / len(recalls)}


def recalls(
    images: Tensor, texts: Tensor, image_ids: Tensor, text_ids: Tensor, group_ids: Tensor | None = None
) -> dict[str, float]:
    """Row i pairs `images[i]` with `texts[i]`. Each row's text is a query, and so is each distinct image."""
    return Ranking.of(images, texts, image_ids, text_ids, group_ids).recalls()


def distinct_rows(ids: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each distinct id, and for each row which of those it is."""
    _, first, which = np.unique(ids.cpu().numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(first).to(ids.device), torch.from_numpy(which).to(ids.device)


def embed_split(model: DualEncoder, evaluation: Evaluation) -> tuple[dict[str, Tensor], float]:
    """The arguments of `recalls`, and the loss. The split is one batch, so that no score depends on how it was read."""
    has_groups = getattr(evaluation.dataset, "group_ids", None) is not None
    names = ("images", "texts", "image_ids", "text_ids", *(["group_ids"] if has_groups else []))
    device = evaluation.accelerator.device
    use_speedups(model, evaluation.args.speedups)  # a model that was loaded for the test has not seen the options
    records: list[tuple[np.ndarray, ...]] = []
    for batch in evaluation:
        outputs = model(batch, embed_only=True)
        by_example = [np.split(outputs[name].cpu().numpy(), np.cumsum(batch["views"])[:-1]) for name in names]
        records += zip(*by_example, strict=True)
    columns = zip(*evaluation.gather(records), strict=True)
    rows = {name: torch.from_numpy(np.concatenate(each)).to(device) for name, each in zip(names, columns, strict=True)}
    loss = model.losses(rows | {"scale": model.scale(), "bias": model.logit_bias}, evaluation.accelerator)["loss"]
    return rows, float(loss)


def show_queries(rows: dict[str, Tensor], evaluation: Evaluation, count: int = 6, top: int = 5) -> None:
    """Evenly spaced queries, each with its nearest images. A right one has a green frame."""
    first, _ = distinct_rows(rows["image_ids"])
    owners = rows.get("group_ids", rows["image_ids"])
    cells: list[Any] = []
    top = min(top, len(first))
    for query in np.unique(np.linspace(0, len(rows["texts"]) - 1, count + 2)[1:-1].astype(int)).tolist():
        scores, nearest = (rows["images"][first] @ rows["texts"][query]).topk(top)
        right = owners[rows["text_ids"] == rows["text_ids"][query]].tolist()
        cells.append((None, evaluation.dataset.show(query)[1]))
        for score, index in zip(scores.tolist(), first[nearest].tolist(), strict=True):
            picture = ImageOps.contain(evaluation.dataset.show(index)[0], (120, 120))
            hit = int(owners[index]) in right
            cells.append((ImageOps.expand(picture, 4, "green" if hit else "gainsboro"), f"{score:.2f}"))
    evaluation.log_image("queries", contact_sheet(cells, columns=top + 1, size=128))
