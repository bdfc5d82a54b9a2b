"""Sets a distillation up: which towers learn, the teacher's embeddings, the student, and its loaders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator

from samestep.engine import make_loader
from samestep.readers.splits.names import split_word
from samestep.readers.splits.policy import needed
from samestep.tasks.common.dual_encoder.data import Collate
from samestep.tasks.common.dual_encoder.loaders import sample_texts
from samestep.tasks.common.pretrained import weights_digest
from samestep.tasks.common.speedups import use_speedups
from samestep.tasks.common.towers.unknown_text import check_texts
from samestep.tasks.common.white_level import choose_white
from samestep.tasks.contrastive.distillation.building import change_towers, ready_to_learn
from samestep.tasks.contrastive.distillation.defaults import with_cut, with_lessons
from samestep.tasks.contrastive.distillation.inputs import TOWERS, Inputs, Views
from samestep.tasks.contrastive.distillation.lessons import CollateLessons, Lessons
from samestep.tasks.contrastive.distillation.projection import fit_projection
from samestep.tasks.contrastive.distillation.storing import Storing, stacked
from samestep.tasks.contrastive.distillation.student import Student
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.saving import load_trainable
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.named_sets import by_split, role_of

_FITTED_INPUTS = 4096  # for a new tower's projection


@dataclass
class Course:
    args: Any  # with the defaults that the teacher and the data decide
    student: Student
    lessons: dict[str, Lessons | None]  # by split

    def loaders(self) -> list[Any]:
        """For training, validation and test."""
        collate = CollateLessons(Collate(self.student.text_tower.tokenizing))
        return by_split({name: make_loader(each, collate) for name, each in self.lessons.items()})


def plan_course(args: Any, source: Path | None, splits: Any, accelerator: Accelerator, logger: Logger) -> Course:
    """`source` is a saved student to start from, or to test."""
    teacher = load_trainable(args.teacher, arch=args.arch).requires_grad_(False)
    use_speedups(teacher, args.speedups)
    parts = needed(splits, args.test_only)
    inputs = {name: Inputs(each, _views(args) if name == "train" else Views()) for name, each in parts.items() if each}
    if not args.test_only:
        args = with_cut(args, teacher, inputs["train"])
    start = source or args.model
    model = load_trainable(start) if start else load_trainable(args.teacher, arch=args.arch)
    own_towers = _own_towers(args, model if start else None, teacher)
    learning = [tower for tower in own_towers if tower != args.freeze]
    if not args.test_only:
        _check_data(args, inputs["train"], learning)
        change_towers(model, start or args.teacher, args, sample_texts(splits.train))
    white = choose_white(args, teacher.preprocessing.white, splits.reader.brightest(splits.train), logger)
    for each in (teacher, model):
        each.image_tower.set_white(white)

    space, storing = teacher.space_id(), Storing(teacher, accelerator, logger, args.num_workers)
    lessons: dict[str, Lessons | None] = dict.fromkeys(parts)
    for name, own in inputs.items():
        as_pairs = own.are_pairs and (name != "train" or args.needs_pairs)
        running = learning if name == "train" else own_towers  # an earlier student's frozen tower is still scored
        if made := Lessons(own, running, as_pairs, bool(args.group_column)):
            _give_targets(made, name, storing, args)
            made.preprocessing = model.preprocessing
            made.fingerprint = f"{own.examples.fingerprint} {space} {running} {as_pairs}"
            lessons[name] = made
    if (train := lessons["train"]) is not None:
        if not args.resumes:
            _fit_new_heads(train, Storing(model, accelerator, logger, args.num_workers, embeds=False), args)
        first_val = next((each for name, each in lessons.items() if role_of(name) == "val" and each), None)
        count = len(train.inputs.distinct(learning[0]))
        args = with_lessons(args, count, len(train), validates_pairs=bool(first_val and first_val.as_pairs))
    return Course(args, ready_to_learn(model, learning, space, args), lessons)


def _views(args: Any) -> Views:
    min_area, flip = args.min_crop_area if "crop" in args.augment else 1.0, "flip" in args.augment
    return Views(args.teacher_views if min_area < 1 else min(args.teacher_views, 1 + flip), min_area, flip)


def _own_towers(args: Any, start: ContrastiveModel | None, teacher: ContrastiveModel) -> list[str]:
    """Those that are not the teacher's. A saved student may have such already."""
    if start is not None and start.width != teacher.width:
        raise UserError(f"The student's embeddings have {start.width} dimensions, and the teacher's {teacher.width}.")

    def differs(tower: str) -> bool:
        parts = (f"{tower}_tower", f"{tower}_head") if start else ()
        return any(weights_digest(getattr(start, each)) != weights_digest(getattr(teacher, each)) for each in parts)

    own = [tower for tower in TOWERS if args.changes(tower) or differs(tower)]
    if not own:
        raise UserError("The student is the teacher itself. Make it smaller, as with --image_size or --image_layers.")
    if own == [args.freeze]:
        raise UserError(f"--freeze {args.freeze} leaves nothing to learn: the student's other tower is the teacher's.")
    return own


def _check_data(args: Any, train: Inputs, learning: list[str]) -> None:
    for tower in learning:
        if not len(train.distinct(tower)):
            cause = " and ".join(f"--{name}" for name in args.changes(tower)) or "the starting model"
            raise UserError(f"The {tower} tower must learn because of {cause}, and the training data has no {tower}s.")
    if args.needs_pairs and not train.are_pairs:
        raise UserError("--affinity_weight and --contrastive_weight need a text for every training image.")


def _give_targets(lessons: Lessons, split: str, storing: Storing, args: Any) -> None:
    inputs, lessons.targets = lessons.inputs, {}
    if "text" in lessons.rows:
        check_texts(storing.model.tokenizer, sample_texts(inputs.examples), split, args, storing.logger)
    for tower in lessons.rows:
        what = f"{split_word(split)} {tower}s with the teacher"
        lessons.targets[tower] = storing.of(inputs, tower, inputs.distinct(tower), what, inputs.views.count)


def _fit_new_heads(train: Lessons, storing: Storing, args: Any) -> None:
    for tower in (tower for tower in train.learning if getattr(args, f"{tower}_model")):
        rows = train.inputs.distinct(tower)
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _FITTED_INPUTS), dtype=int)]
        features = storing.of(train.inputs, tower, rows, f"training {tower}s with the student's new tower")
        ids, head = train.inputs.ids(tower)[rows], getattr(storing.model, f"{tower}_head")
        fit_projection(head, stacked(features, ids), stacked(train.targets[tower], ids))
