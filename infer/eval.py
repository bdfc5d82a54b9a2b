"""Score contrastive models side by side on the same examples."""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from samestep.readers.image_text.options import GroupOptions, HoldOutOptions
from samestep.utils.errors import UserError
from samestep.utils.options import EmbeddingOptions, OptionGroup
from samestep.utils.script import run_script
from samestep.utils.text.terminal import say

if TYPE_CHECKING:
    from samestep.tasks.contrastive.classes import Classes
    from samestep.tasks.contrastive.comparison.data import ScoredData
    from samestep.tasks.contrastive.comparison.scorecard import Scorecard


@dataclass
class _Arguments(OptionGroup):
    models: Positional[tuple[str, ...]]
    """Run folders, saved or exported models, and pretrained models on the Hub or in a folder."""
    data: tuple[str, ...] = ()
    """Images with captions or classes, in any form that training reads."""
    split: Literal["train", "val", "test", "all"] | None = None
    """The part of the data to score. Default: test, or else val, or else what the runs held out, or else all."""
    zero_shot_templates: tuple[str, ...] | None = None
    """For top1 and top5: a class is the mean over these captions and its own. Default: as each model was trained."""
    jsonl: bool = False
    """Print a JSON object for each model, in place of the table."""


@dataclass
class Options(EmbeddingOptions, HoldOutOptions, GroupOptions, _Arguments):
    """Print each model's recall, and its accuracy on classes, with 95% intervals, its size and its time an input."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.models or not self.data:
            raise UserError("Name the models and then the data, as in: samestep eval runs/mine --data my_photos")
        if not all("{}" in each for each in (self.class_template, *(self.zero_shot_templates or ()))):
            raise UserError("A template needs {} where the class goes, as in 'a photo of a {}'.")


def main(args: Options) -> None:
    from samestep.tasks.contrastive.comparison.data import read_scored_data
    from samestep.tasks.contrastive.comparison.table import differences_table, scorecard_table

    remembered = [_remembered_classes(name) for name in args.models]
    data = read_scored_data(args.data, args, args.split, args.models)
    say(f"Scoring {data.description}.", file=sys.stderr if args.jsonl else None, flush=True)
    # All models choose among the same classes, and each has its own captions for them.
    own = set(data.examples.texts()) if data.examples.kinds == {"label"} else set()
    known = [*remembered, replace(remembered[0], names=data.classes)]
    names = tuple(sorted({name for each in known for name in each.among(own).names}))
    cards = []
    for name, classes in zip(args.models, remembered, strict=True):
        cards.append(_score(name, data, replace(classes, names=names), args))
        if args.jsonl:
            scored = {"split": data.split, "examples": len(data.examples)}
            say(json.dumps({"model": name} | scored | cards[-1].as_json()), flush=True)
    if not args.jsonl:
        say("\n" + "\n\n".join(filter(None, [scorecard_table(cards), differences_table(cards)])))


def _remembered_classes(name: str) -> "Classes":
    from samestep.tasks.contrastive.classes import Classes
    from samestep.utils.saved import no_model, read_model_config, reading_model, saved_model

    path = Path(name).expanduser()
    if len(path.parts) > 1 and Path(path.parts[0]).is_dir() and not path.exists():
        raise no_model(name)  # before the models ahead of it are run
    if (folder := saved_model(name)) is None:
        return Classes()
    with reading_model(folder):
        return Classes.from_json(read_model_config(folder, "contrastive").get("classes"))


def _score(name: str, data: "ScoredData", classes: "Classes", args: Options) -> "Scorecard":
    """One model is in memory at a time."""
    from samestep.tasks.common.dual_encoder.loaders import sample_texts
    from samestep.tasks.common.towers.unknown_text import unreadable, why_unreadable
    from samestep.tasks.contrastive.comparison.scorecard import score_model
    from samestep.tasks.contrastive.saving import open_model

    if "class_template" in args.given:
        classes = replace(classes, template=args.class_template)
    if args.zero_shot_templates is not None:
        classes = replace(classes, zero_shot_templates=args.zero_shot_templates)
    model = open_model(name, args.device, args.mixed_precision, args.arch)
    texts = list(sample_texts(data.examples))
    if lost := unreadable(model.tokenizer, texts):
        count = f"{len(lost):,} of {len(texts):,} texts"
        say(f"warning: {name} cannot read {count}: {why_unreadable(lost[0])}.", file=sys.stderr)
    return score_model(name, model, data.examples, classes, data.groups_match, args.num_workers)


if __name__ == "__main__":
    run_script(main, Options)
