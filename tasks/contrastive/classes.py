"""The classes that a model chooses between, and the captions that stand for each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.nn import functional

from samestep.readers.image_text.class_names import name_as_written
from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.columns import class_caption
from samestep.readers.image_text.schema.rows import Example
from samestep.readers.image_text.streaming.streams import Stream
from samestep.tasks.contrastive.options import TEMPLATES
from samestep.utils.named_sets import role_of
from samestep.utils.options import TrainOptions

_CLASS_SAMPLE, _KIND_SAMPLE = 10_000, 100  # of a stream
Options = TypeVar("Options", bound=TrainOptions)


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...] = ()
    template: str = "{}"  # makes the caption that training sees
    zero_shot_templates: tuple[str, ...] = TEMPLATES

    @classmethod
    def from_json(cls, values: dict[str, Any] | None) -> "Classes":
        if not values:
            return cls()
        return cls(tuple(values["names"]), values["template"], tuple(values["zero_shot_templates"]))

    def among(self, names: Iterable[str]) -> "Classes":
        """These classes first, and then its own that they lack. A set that shares none with them is another task."""
        given = tuple(names)
        known, own = set(map(_plain, given)), set(map(_plain, self.names))
        return replace(self, names=(*given, *(sorted(own - known) if own & known else ())))

    def vectors(self, encode: Callable[[list[str]], Tensor]) -> Tensor:
        """[classes, width]: the mean over each class's own caption and the zero-shot templates, of unit length."""
        first, *others = (
            encode([class_caption(name, template) for name in self.names])
            for template in (self.template, *self.zero_shot_templates)
        )
        return functional.normalize(sum(others, first))


def with_criterion(args: Options, splits: Any) -> Options:
    """`top1` picks the best model of a new run on classes, unless the user chose."""
    if args.resumes or {"criterion", "criterion_direction"} & set(args.given):
        return args
    val = next((each for key, each in splits.parts.items() if role_of(key) == "val"), None)
    return args.with_values(criterion="top1") if _kinds(splits.train) == _kinds(val) == {"label"} else args


def class_names(data: Any, template: str) -> tuple[str, ...]:
    """Of the labelled examples among `Examples` or at the start of a stream. `template` made their captions."""
    examples: Iterable[Example] = ()
    if isinstance(data, Examples):
        labelled = data.select(data.is_of_kind("label"))
        examples = labelled.select(np.unique(labelled.text_ids, return_index=True)[1])
    elif "label" in _kinds(data):
        examples = (each for each in data.sample(_CLASS_SAMPLE) if each.kind == "label")
    return tuple(sorted({each.text: name_as_written(each, template) for each in examples}.values()))


def _kinds(data: Examples | Stream | None) -> set[str]:
    if isinstance(data, Stream):
        return {each.kind for each in data.sample(_KIND_SAMPLE)}
    return data.kinds if data else set()


def _plain(name: str) -> str:
    return class_caption(name, "{}")
