"""Recall@k in both directions, in bounded memory, and a picture of some queries."""

from typing import Any

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from samestep.engine import Evaluation
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.speedups import use_speedups
from samestep.utils.sheets import contact_sheet

CUTOFFS = (1, 5, 10)
RECALLS = (*(f"{way}_r{k}" for way in ("text_to_image", "image_to_text") for k in CUTOFFS), "mean_recall")
_BLOCK = 1 << 24  # scores held at once


def first_hits(queries: Tensor, candidates: Tensor, pairs: Tensor) -> Tensor:
    """For each query, how many wrong candidates come before its best right one. `pairs` is [2, n]: query, candidate.

    A tie counts against the query, or a model that maps everything to one point would be perfect.
    """
    ranks = []
    size = max(1, _BLOCK // len(candidates))
    for start in range(0, len(queries), size):
        with torch.autocast(queries.device.type, enabled=False):
            scores = queries[start : start + size] @ candidates.T
        rows, columns = pairs[:, (pairs[0] >= start) & (pairs[0] < start + size)]
        rows = rows - start
        best = scores.new_full((len(scores),), -torch.inf).scatter_reduce(0, rows, scores[rows, columns], "amax")
        scores[rows, columns] = -torch.inf
        ahead = (scores >= best[:, None]).sum(1)
        ranks.append(torch.where(best.isfinite(), ahead, max(len(candidates), *CUTOFFS)))
    return torch.cat(ranks)


def recalls(images: Tensor, texts: Tensor, image_ids: Tensor, text_ids: Tensor) -> dict[str, float]:
    """Row i pairs `images[i]` with `texts[i]`. Each row's text is a query, and so is each distinct image."""
    (image_first, image_of), (text_first, text_of) = _distinct(image_ids), _distinct(text_ids)
    images, texts = images[image_first], texts[text_first]
    ranks = {
        "text_to_image": first_hits(texts, images, torch.stack([text_of, image_of]))[text_of],
        "image_to_text": first_hits(images, texts, torch.stack([image_of, text_of])),
    }
    scores = {f"{way}_r{k}": int((ranks[way] < k).sum()) / len(ranks[way]) for way in ranks for k in CUTOFFS}
    return scores | {"mean_recall": sum(scores.values()) / len(scores)}


def _distinct(ids: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each distinct id, and for each row which of those it is."""
    _, first, which = np.unique(ids.cpu().numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(first).to(ids.device), torch.from_numpy(which).to(ids.device)


def embed_split(model: DualEncoder, evaluation: Evaluation) -> tuple[dict[str, Tensor], float]:
    """The arguments of `recalls`, and the loss. The split is one batch, so that no score depends on how it was read."""
    names, device = ("images", "texts", "image_ids", "text_ids"), evaluation.accelerator.device
    use_speedups(model, evaluation.args.speedups)  # a model that was loaded for the test has not seen the options
    records: list[tuple[np.ndarray, ...]] = []
    for batch in evaluation:
        outputs = model(batch, embed_only=True)
        by_example = [np.split(outputs[name].cpu().numpy(), np.cumsum(batch["views"])[:-1]) for name in names]
        records += zip(*by_example, strict=True)
    columns = zip(*evaluation.gather(records), strict=True)
    rows = {name: torch.from_numpy(np.concatenate(each)).to(device) for name, each in zip(names, columns, strict=True)}
    loss = model.loss_of(rows | {"scale": model.scale(), "bias": model.logit_bias}, evaluation.accelerator)
    return rows, float(loss)


def evaluate_retrieval(model: DualEncoder, evaluation: Evaluation) -> dict[str, float]:
    rows, loss = embed_split(model, evaluation)
    if evaluation.is_main and hasattr(evaluation.dataset, "show") and len(evaluation.dataset) == len(rows["images"]):
        _show_queries(rows, evaluation)
    return {"loss": loss, **recalls(**rows)}


def _show_queries(rows: dict[str, Tensor], evaluation: Evaluation, count: int = 6, top: int = 5) -> None:
    """Evenly spaced queries, each with its nearest images. A right one has a green frame."""
    first, _ = _distinct(rows["image_ids"])
    cells: list[Any] = []
    top = min(top, len(first))
    for query in np.unique(np.linspace(0, len(rows["texts"]) - 1, count + 2)[1:-1].astype(int)).tolist():
        scores, nearest = (rows["images"][first] @ rows["texts"][query]).topk(top)
        right = rows["image_ids"][rows["text_ids"] == rows["text_ids"][query]].tolist()
        cells.append((None, evaluation.dataset.show(query)[1]))
        for score, index in zip(scores.tolist(), first[nearest].tolist(), strict=True):
            picture = ImageOps.contain(evaluation.dataset.show(index)[0], (120, 120))
            hit = int(rows["image_ids"][index]) in right
            cells.append((ImageOps.expand(picture, 4, "green" if hit else "gainsboro"), f"{score:.2f}"))
    evaluation.picture("queries", contact_sheet(cells, columns=top + 1, size=128))
