"""The table that ends a distillation: teacher and student side by side."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator

from samestep.engine.toolkit import precision_in_use
from samestep.tasks.common.dual_encoder.evaluation import recalls
from samestep.tasks.contrastive.comparison.scorecard import measure_costs
from samestep.tasks.contrastive.comparison.table import scorecard_table
from samestep.tasks.contrastive.distillation.course import Course
from samestep.tasks.contrastive.distillation.inputs import TOWERS
from samestep.tasks.contrastive.distillation.lessons import Lessons
from samestep.tasks.contrastive.distillation.storing import stacked
from samestep.tasks.contrastive.saving import open_model
from samestep.utils.named_sets import role_of
from samestep.utils.saved import saved_model

_RECALLS = ("text_to_image_r1", "image_to_text_r1", "mean_recall")
_TIMED = 128  # inputs at most


def side_by_side(course: Course, results: Mapping[str, Any], accelerator: Accelerator) -> str:
    """On the test data, or else the validation data. The teacher's scores come from its stored embeddings."""
    args, found = course.args, {name: each for name, each in course.lessons.items() if each}
    split = next(name for role in ("test", "val", "train") for name in found if role_of(name) == role)
    lessons, scores = found[split], {} if split == "train" else _teachers_scores(found[split])
    examples = {
        tower: [lessons.inputs.examples[row] for row in lessons.inputs.distinct(tower)[:_TIMED]] for tower in TOWERS
    }
    images, texts = [each.image for each in examples["image"]], [each.text for each in examples["text"]]
    settings = str(accelerator.device), precision_in_use(accelerator)
    teacher = measure_costs("teacher", open_model(args.teacher, *settings, args.arch), images, texts)
    student = measure_costs("student", open_model(str(saved_model(args.checkpoint_dir)), *settings), images, texts)
    teacher.scores = scores
    student.scores = {name: value for name in scores if (value := results.get(f"{split}/{name}")) is not None}
    title = "Teacher and student" + ("" if split == "train" else f", on {split}")
    return f"\n{title}:\n{scorecard_table([teacher, student], list(scores))}"


def _teachers_scores(lessons: Lessons) -> dict[str, float]:
    agreements = {f"{tower}_agreement": 1.0 for tower in lessons.learning}
    if not lessons.as_pairs:
        return agreements
    ids = [lessons.inputs.ids(tower) for tower in TOWERS]
    vectors = [stacked(lessons.targets[tower], own) for tower, own in zip(TOWERS, ids, strict=True)]
    groups = None if lessons.group_ids is None else torch.tensor(lessons.group_ids)
    found = recalls(vectors[0], vectors[1], torch.tensor(ids[0]), torch.tensor(ids[1]), groups)
    return {name: found[name] for name in _RECALLS} | agreements
