"""A loaded model's scores on some examples, by the code of a run's own test, with its size and speed."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.columns import class_caption
from samestep.readers.images.files import ImageRef, open_image
from samestep.tasks.common.dual_encoder.encoder import Encoder
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.dual_encoder.objectives import contrastive_loss
from samestep.tasks.common.towers.unknown_text import unreadable
from samestep.tasks.contrastive.classes import Classes
from samestep.tasks.contrastive.evaluation import score_classes, score_retrieval
from samestep.tasks.contrastive.inference import ImageEmbedder, TextEmbedder
from samestep.utils.uncertainty import Uncertainty

_TIMED_ON_A_CPU, _TIMED_ELSEWHERE = (16, 64), (128, 128)  # images and texts
_TIMED_SIDE = 256  # pixels. Larger photos would time their own resizing
_MOST_PASSES, _ENOUGH_SECONDS = 3, 1.0
T = TypeVar("T")


@dataclass
class Scorecard:
    model: str
    scores: dict[str, float] = field(default_factory=dict)
    uncertainty: Uncertainty = field(default_factory=Uncertainty)
    size_bytes: int | None = None
    ms_per_image: float | None = None
    ms_per_text: float | None = None

    def as_json(self) -> dict[str, Any]:
        """The intervals and chance levels are named as in results.json."""
        costs = {"size_bytes": self.size_bytes, "ms_per_image": self.ms_per_image, "ms_per_text": self.ms_per_text}
        scores = {name: value if math.isfinite(value) else None for name, value in self.scores.items()}
        return {"model": self.model, **scores, **costs, **self.uncertainty.numbers()}


def score_model(
    name: str,
    model: Encoder,
    examples: Examples,
    classes: Classes | None = None,
    groups_match: bool = False,
    workers: int | None = None,
) -> Scorecard:
    """Recall in both directions and, where the texts are class names, zero-shot accuracy. Each has its interval.

    `classes` says how such a name becomes a caption, and which other classes compete.
    With `groups_match`, the rows of one group are right for each other, as under --group_column.
    """
    classes, are_classes = classes or Classes(), examples.kinds == {"label"}
    texts, images = list(examples.texts()), [example.image for example in examples]
    captions = [class_caption(text, classes.template) for text in texts] if are_classes else texts
    # As in a run's test, a few texts that the model cannot read are misses.
    encode = TextEmbedder(model, allow_unknown=bool(unreadable(model.tokenizer, captions + list(classes.names))))
    rows = {"images": ImageEmbedder(model, workers)(images, examples.image_ids.tolist()), "texts": encode(captions)}
    ids = {"image_ids": examples.image_ids, "text_ids": examples.text_ids}
    ids |= {"group_ids": examples.group_ids} if groups_match else {}
    rows |= {key: torch.tensor(each, device=model.device) for key, each in ids.items()}

    card = measure_costs(name, model, images, captions)
    card.uncertainty.examples = examples.fingerprint
    card.scores, _ = score_retrieval(rows, examples.draws, card.uncertainty, model.matryoshka_dims)
    if are_classes:
        names = dict(zip(examples.text_ids.tolist(), texts, strict=True))
        card.scores |= score_classes(rows, examples.draws, card.uncertainty, names, classes, encode)[0]
    if isinstance(model, DualEncoder):
        with torch.no_grad():
            temperature = {"scale": model.scale(), "bias": model.logit_bias}
            card.scores["loss"] = float(contrastive_loss(model, rows | temperature, None))
    return card


def measure_costs(name: str, model: Encoder, images: Sequence[ImageRef] = (), texts: Sequence[str] = ()) -> Scorecard:
    """A scorecard without scores. A few of the inputs are timed, with the images decoded beforehand.

    A model that is no torch module says its own `size_bytes`.
    """
    size = getattr(model, "size_bytes", None)
    if size is None and isinstance(model, nn.Module):
        size = 4 * sum(each.numel() for each in model.parameters())  # as it is saved, in float32
    image_count, text_count = _TIMED_ON_A_CPU if model.device.type == "cpu" else _TIMED_ELSEWHERE
    pictures, captions = list(map(_decoded, _spread(images, image_count))), _spread(texts, text_count)
    lost = unreadable(model.tokenizer, captions)
    per_image = _milliseconds_each(model.encode_images, pictures)
    per_text = _milliseconds_each(model.encode_texts, [text for text in captions if text not in lost])
    return Scorecard(name, size_bytes=size, ms_per_image=per_image, ms_per_text=per_text)


def _spread(inputs: Sequence[T], count: int) -> list[T]:
    """Evenly spaced, distinct ones."""
    distinct = list(dict.fromkeys(inputs))
    return distinct[:: max(1, len(distinct) // count)][:count]


def _decoded(image: ImageRef) -> Any:
    picture = open_image(image, _TIMED_SIDE)
    return picture.reduce(max(1, min(picture.size) // _TIMED_SIDE))


def _milliseconds_each(encode: Callable[[list[Any]], Tensor], sample: list[Any]) -> float | None:
    """The quickest of a few passes, after one input that warms the model up."""
    if not sample:
        return None
    encode(sample[:1])
    seconds: list[float] = []
    while len(seconds) < _MOST_PASSES and sum(seconds) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        encode(sample).cpu()
        seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds) / len(sample)
