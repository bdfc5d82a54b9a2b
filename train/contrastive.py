"""Teach an image tower and a text tower to put matching pictures and captions in the same place."""

import shlex
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from samestep.readers.image_text.options import ImagePairOptions
from samestep.tasks.contrastive.distillation.options import DistillationOptions
from samestep.tasks.contrastive.options import PUBLISHED_MODEL
from samestep.utils.options.training import everyday_options
from samestep.utils.redaction import redacted
from samestep.utils.script import run_script


@dataclass
class Options(DistillationOptions, ImagePairOptions):
    """Image-text contrastive training. With only --train_data it tunes SigLIP 2; without, a demo names glyphs."""

    task: ClassVar[str] = "contrastive"
    everyday: ClassVar[tuple[str, ...]] = everyday_options(
        "model", "image_column", "text_column", "train_last_blocks", "teacher"
    )
    default_epochs: ClassVar[int] = 8
    demo: ClassVar[dict[str, Any]] = {
        "image_model": "tiny",
        "text_model": "tiny",
        "embed_dim": 128,
        "augment": ("crop",),
        "min_crop_area": 0.9,
        "batch_size": 128,
    }

    base_lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. Default: 5e-4 for new heads and LoRA; for a --model, from 1e-4 for one block to 1e-5."""
    criterion: str = "mean_recall"
    """The validation metric that picks best/. Default: mean_recall, or top1 where the texts are classes."""

    def __post_init__(self) -> None:
        if self.is_demo and self.image_model == "tiny" and not (self.model or self.pretrained_weights):
            self.image_size, self.temperature = self.image_size or 32, self.temperature or 0.1
            self.base_lr = 2e-3 if self.base_lr is None else self.base_lr
        if self.base_lr is None:
            self.base_lr = 1e-5 if self.model and not self.lora_rank else 5e-4
        super().__post_init__()


def main(args: Options) -> None:
    (distil if args.teacher else learn_from_pairs)(args)


def learn_from_pairs(args: Options) -> None:
    from samestep.engine import start_run
    from samestep.tasks.common.glyphs import load_splits_or_demo
    from samestep.tasks.contrastive.defaults import with_start, with_tuning

    args = with_start(args)
    accelerator, logger = start_run(args)
    splits = load_splits_or_demo(args, logger)

    from samestep.engine import build_optimizer, do_test, do_train, starting_model
    from samestep.tasks.common.dual_encoder.building import lr_scales
    from samestep.tasks.common.dual_encoder.loaders import sample_texts
    from samestep.tasks.contrastive.building import model_at_start, prepare_model
    from samestep.tasks.contrastive.classes import with_criterion
    from samestep.tasks.contrastive.data import make_loaders
    from samestep.tasks.contrastive.duration import describe_duration
    from samestep.tasks.contrastive.saving import load

    args = with_criterion(args, splits)
    source = starting_model(args)
    model = model_at_start(args, source, sample_texts(splits.train), logger)
    args = with_tuning(args, model, splits.train, accelerator.device)
    prepare_model(model, args)
    if duration := describe_duration(args, model, splits, accelerator):
        logger.log_messages(duration)
    train, val, test = make_loaders(args, splits, model, accelerator, logger)
    if not args.test_only:
        optimizer = build_optimizer(args, model, lr_scales(args))
        do_train(args, model, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger)
    start = partial(model_at_start, args, source) if args.start else None
    do_test(args, model, accelerator, test, logger, load=load, val=val, start=start)
    if not args.test_only:
        logger.log_messages(next_commands(args))


def distil(args: Options) -> None:
    from samestep.engine import build_optimizer, do_test, do_train, start_run, starting_model
    from samestep.readers.image_text.unpaired import load_any_splits
    from samestep.tasks.common.glyphs import load_splits_or_demo
    from samestep.tasks.contrastive.defaults import with_precision
    from samestep.tasks.contrastive.distillation.building import student_lr_scales
    from samestep.tasks.contrastive.distillation.course import plan_course
    from samestep.tasks.contrastive.distillation.report import side_by_side
    from samestep.tasks.contrastive.distillation.student import Student
    from samestep.tasks.contrastive.saving import load

    args = with_precision(args, str(args.teacher))
    accelerator, logger = start_run(args)
    splits = load_splits_or_demo(args, logger, load_any_splits)
    course = plan_course(args, starting_model(args), splits, accelerator, logger)
    args, student, (train, val, test) = course.args, course.student, course.loaders()
    if not args.test_only:
        optimizer = build_optimizer(args, student, student_lr_scales(args))
        do_train(args, student, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger)
    results = do_test(args, student, accelerator, test, logger, load=lambda folder: Student.of(load(folder)), val=val)
    if logger.is_main and not args.test_only:
        logger.log_messages(side_by_side(course, results, accelerator))


def next_commands(args: Options) -> str:
    from samestep.tasks.common.glyphs import glyph_folder

    run = args.checkpoint_dir
    if args.is_demo:
        commands = [
            ["search", run, str(glyph_folder()), "latin small letter e with breve"],
            ["train", "contrastive", "--train_data", "YOUR_FOLDER"],
        ]
    else:
        commands = [["search", run, "FOLDER", "a dog on a beach"], ["serve", run, "FOLDER"]]
    lines = ["Try next:", *(f"  samestep {shlex.join(each)}" for each in commands)]
    if not (args.start or args.is_demo):
        data = "DATA" if not (args.test_data or args.val_data) else (args.test_data or args.val_data)[0]
        comparison = shlex.join(["eval", run, PUBLISHED_MODEL, "--data", redacted(data)])
        lines += ["A published image-text model often beats two towers under new heads. To compare, on held-out data:"]
        lines += [f"  samestep {comparison}"]
    return "\n".join(lines)


if __name__ == "__main__":
    run_script(main, Options)
